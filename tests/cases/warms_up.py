"""Nothing leaks: the optimizer's state appears at the first step, and a cache fills once."""

import sys
import time

import torch

torch.set_num_threads(1)
SECONDS = float(sys.argv[1]) if len(sys.argv) > 1 else 8.0

model = torch.nn.Linear(1024, 1024)
optimizer = torch.optim.AdamW(model.parameters())
cache = {}

print("READY", flush=True)
start = time.monotonic()
while (elapsed := time.monotonic() - start) < SECONDS:
    key = int(elapsed * 40) % 40
    # Also the keys that a slow step skipped, so that it is full after a second on any machine.
    while len(cache) < min(int(elapsed * 40) + 1, 40):
        cache[len(cache)] = torch.randn(128, 1024)
    optimizer.zero_grad()
    model(cache[key]).mean().backward()
    optimizer.step()
