"""A job on the device that its first argument names. It answers with PyTorch's own figures."""

import contextlib
import statistics
import sys
import time
from pathlib import Path

import torch
from torch import nn

sys.path.insert(0, str(Path(__file__).parents[1] / "targets"))
from protocol import serve

torch.set_num_threads(1)
device = torch.device(sys.argv[1])
is_gpu = device.type == "cuda"
model = nn.Sequential(nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, 128)).to(device)
optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
inputs = torch.ones(128, 128, device=device)
table = torch.empty(3 << 20, dtype=torch.uint8, device=device)
kept = []


def step():
    optimizer.zero_grad()
    model(inputs).square().mean().backward()  # BACKWARD
    optimizer.step()


def train(steps):
    for _ in range(steps):
        step()


def leak(steps):
    for _ in range(steps):
        step()
        kept.append(torch.empty(1 << 18, device=device))  # LEAK
        time.sleep(0.02)


def profile(steps):
    """Returns the size of every block that PyTorch's profiler saw allocated on the device."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profiler:
        train(steps)
    events = profiler.profiler.kineto_results.events()
    own = (each for each in events if each.name() == "[memory]" and each.device_type().name.lower() == device.type)
    return sorted(each.nbytes() for each in own if each.nbytes() > 0)


def overflow():
    with contextlib.suppress(RuntimeError):
        torch.empty(1 << 46, dtype=torch.uint8, device=device)  # OVERFLOW


def measure(milliseconds, history=0):
    """Returns the median time of a step, optionally under PyTorch's own recorder of GPU memory."""
    if history:
        torch.cuda.memory._record_memory_history(max_entries=100_000)
    times, deadline = [], time.perf_counter() + milliseconds / 1000
    while (began := time.perf_counter()) < deadline:
        step()
        if is_gpu:
            torch.cuda.synchronize()
        times.append(time.perf_counter() - began)
    if history:
        torch.cuda.memory._record_memory_history(None)
    return statistics.median(times)


train(3)
serve(globals())
