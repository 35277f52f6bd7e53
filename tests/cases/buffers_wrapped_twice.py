"""Each packet's bytes are wrapped whole, and again in part. They count once."""

import sys
import time

import torch

torch.set_num_threads(1)

packets = []

print("READY", flush=True)
deadline = time.monotonic() + float(sys.argv[1])
while time.monotonic() < deadline:
    data = bytearray(b"x" * (512 << 10))
    whole = torch.frombuffer(data, dtype=torch.uint8)  # CULPRIT
    packets.append((whole, torch.frombuffer(data, dtype=torch.uint8, offset=64)))
    time.sleep(0.05)
