"""Times a small training step on a device, with and without each recorder. It prints rows for scripts/gpu-check."""

import json
import statistics
import sys
import tempfile
import time
from pathlib import Path

from harness import TESTS, Recording, Started

PAIRS, MILLISECONDS = 5, 400


def under_record(job, trace, arguments, attach_times):
    began = time.monotonic()
    recording = Recording(trace, ["-p", job.pid, *arguments]).attached()
    attach_times.append(time.monotonic() - began)
    # The first stacks are learned in this time.
    job.ask(f"measure {MILLISECONDS}")
    seconds = job.ask(f"measure {MILLISECONDS}")
    recording.stop()
    return seconds


def ratio(job, measure):
    """Compares each measurement with the plain steps just before and just after it."""
    plain, ratios = job.ask(f"measure {MILLISECONDS}"), []
    for _ in range(PAIRS):
        during, before, plain = measure(), plain, job.ask(f"measure {MILLISECONDS}")
        ratios.append(2 * during / (before + plain))
    return f"{statistics.median(ratios):.2f}x, from {min(ratios):.2f} to {max(ratios):.2f} in {PAIRS} pairs"


def rows(job, device, can_record, trace):
    yield "step, untraced", f"{1e3 * job.ask(f'measure {MILLISECONDS}'):.2f} ms"
    if can_record:
        attach_times = []
        yield "step under record", ratio(job, lambda: under_record(job, trace, [], attach_times))
        yield "step under record --no-native", ratio(job, lambda: under_record(job, trace, ["--no-native"], []))
        yield "attach", f"{statistics.median(attach_times):.2f} s"
    if device != "cpu":
        yield "step under PyTorch's memory history", ratio(job, lambda: job.ask(f"measure {MILLISECONDS} 1"))


def main():
    device, can_record = sys.argv[1], sys.argv[2] == "True"
    job = Started([sys.executable, TESTS / "gpu/job.py", device])
    try:
        job.out.until("READY")
        with tempfile.TemporaryDirectory() as folder:
            for row in rows(job, device, can_record, Path(folder) / "trace"):
                print(json.dumps(row), flush=True)
    finally:
        job.kill()
