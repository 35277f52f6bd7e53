"""The target of the benchmark: times steps of a workload, plainly or under an in-process profiler."""

import contextlib
import statistics
import sys
import tempfile
import time
from pathlib import Path

import memray
import torch

sys.path.insert(0, str(Path(__file__).resolve().parents[2] / "tests/targets"))
import workloads
from protocol import serve

step = getattr(workloads, sys.argv[1])()


def profiler(name, folder):
    return {
        "none": contextlib.nullcontext,
        "profiler": lambda: torch.profiler.profile(profile_memory=True),
        "profiler-stacks": lambda: torch.profiler.profile(profile_memory=True, with_stack=True),
        "profiler-shapes": lambda: torch.profiler.profile(profile_memory=True, with_stack=True, record_shapes=True),
        "memray": lambda: memray.Tracker(f"{folder}/memray"),
        "memray-native": lambda: memray.Tracker(f"{folder}/memray", native_traces=True),
    }[name]()


def measure(milliseconds, tool="none"):
    times = []
    with tempfile.TemporaryDirectory() as folder, profiler(tool, folder):
        began = last = time.perf_counter()
        while last < began + milliseconds / 1000:
            step()
            now = time.perf_counter()
            times.append(now - last)
            last = now
    return {"median": statistics.median(times), "steps": len(times), "seconds": time.perf_counter() - began}


serve(globals())
