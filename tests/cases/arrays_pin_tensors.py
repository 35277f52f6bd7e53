"""Results are kept as NumPy arrays, each of which shares its memory with a tensor and keeps it."""

import sys
import time

import torch

torch.set_num_threads(1)

results = []

print("READY", flush=True)
deadline = time.monotonic() + float(sys.argv[1])
while time.monotonic() < deadline:
    scores = torch.ones(512, 256)  # CULPRIT
    results.append({"scores": scores.numpy(), "when": time.time()})
    time.sleep(0.05)
