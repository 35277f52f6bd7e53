"""The target of the benchmark: times steps of a workload, plainly or under an in-process profiler."""

import contextlib
import gc
import statistics
import sys
import tempfile
import time
from pathlib import Path

import torch

sys.path.insert(0, str(Path(__file__).resolve().parents[2] / "tests/targets"))
import workloads
from protocol import serve

step = getattr(workloads, sys.argv[1])()
profiling = contextlib.ExitStack()
steps_profiled = 0


def memray_tracker(path, **options):
    # The stand-in's Python has no memray.
    import memray

    return memray.Tracker(path, **options)


@contextlib.contextmanager
def memory_history():
    torch.cuda.memory._record_memory_history(stacks="all", max_entries=100_000)
    yield
    torch.cuda.memory._record_memory_history(None)


def begin(tool):
    global steps_profiled
    steps_profiled, folder = 0, profiling.enter_context(tempfile.TemporaryDirectory())
    profilers = {
        "profiler": lambda: torch.profiler.profile(profile_memory=True),
        "profiler-stacks": lambda: torch.profiler.profile(profile_memory=True, with_stack=True),
        "profiler-shapes": lambda: torch.profiler.profile(profile_memory=True, with_stack=True, record_shapes=True),
        "memray": lambda: memray_tracker(f"{folder}/memray"),
        "memray-native": lambda: memray_tracker(f"{folder}/memray", native_traces=True),
        "history": memory_history,
    }
    profiling.enter_context(profilers[tool]())


def end():
    began = time.perf_counter()
    profiling.close()
    stop_seconds = time.perf_counter() - began
    # What the profiler leaves to the cyclic collector would otherwise be freed in a later step.
    gc.collect()
    return {"stop_seconds": stop_seconds, "steps": steps_profiled}


def own_clock():
    """Returns seconds on a clock that stands still while this thread is queued for a core."""
    while True:
        before, now, after = queued_seconds(), time.perf_counter(), queued_seconds()
        if before == after:
            return now - before


def queued_seconds():
    return int(Path("/proc/thread-self/schedstat").read_text().split()[1]) / 1e9


def run(milliseconds):
    """Returns the mean seconds of a step, without the time spent waiting for the core that the twins share."""
    global steps_profiled
    # A GPU's backward pass has a thread of its own, whose wait for the core this thread's clock would count.
    clock = time.process_time if torch.cuda.is_initialized() else own_clock
    began, steps = clock(), measure(milliseconds)["steps"]
    steps_profiled += steps
    return (clock() - began) / steps


def measure(milliseconds):
    times = []
    began = last = time.perf_counter()
    while last < began + milliseconds / 1000:
        step()
        now = time.perf_counter()
        times.append(now - last)
        last = now
    return {"median": statistics.median(times), "steps": len(times), "seconds": last - began}


serve(globals())
