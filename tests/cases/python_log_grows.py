"""No tensor leaks: every value of every step is kept as a Python float."""

import sys
import time

import torch

torch.set_num_threads(1)

history = []
weights = torch.randn(10_000)

print("READY", flush=True)
deadline = time.monotonic() + float(sys.argv[1])
while time.monotonic() < deadline:
    history.append((weights * 2).tolist())  # CULPRIT
    time.sleep(0.05)
