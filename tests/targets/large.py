"""A job that is large in one way, and leaks 64 KiB in each step. Usage: large.py KIND SIZE"""

import os
import sys
import time

import torch

torch.set_num_threads(1)
kind, size = sys.argv[1], int(sys.argv[2])
held, functions, kept, is_parent = [], [], [], True
began = time.monotonic()
if kind == "tensors":
    held = [torch.empty(16) for _ in range(size)]
elif kind == "megabytes":
    held = [torch.ones(1 << 18) for _ in range(size)]
elif kind == "stacks":
    for first in range(0, size, 1000):
        space, numbers = {"torch": torch}, range(first, min(size, first + 1000))
        source = "".join(f"def f{number}():\n    return torch.empty(16)\n" for number in numbers)
        exec(compile(source, f"generated{first}.py", "exec"), space)
        functions += [space[f"f{number}"] for number in numbers]
elif kind == "processes":
    is_parent = all(os.fork() for _ in range(size - 1))
if is_parent:
    print("READY", time.monotonic() - began, flush=True)

calls = 0
while True:
    for _ in range(500 if functions else 0):
        functions[calls % size]()
        calls += 1
    batch = torch.ones(16384)  # CULPRIT
    if is_parent:
        kept.append(batch)
    time.sleep(0.02)
