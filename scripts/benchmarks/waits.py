"""Measures how long `stacks` takes, and what `record --wall` costs a job and a process that it does not trace."""

import statistics
import sys
import time

from benchmarks.overhead import WORKLOADS
from benchmarks.twins import start
from benchmarks.usage import bpf_statistics, program_totals
from harness import TARGETS, Recording, Started, output_of

# Two processes on one core hand a byte back and forth. For each line of input, this prints their context switches a
# second. It takes the 5th percentile of the times of many short bursts, as other work on the host slows the rest.
SWITCHER = """
import os, sys, time
os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
(there, to_there), (back, to_back) = os.pipe(), os.pipe()
if not os.fork():
    while True:
        os.write(to_back, os.read(there, 1))
print("READY", flush=True)
for line in sys.stdin:
    deadline, bursts = time.monotonic() + 1, []
    while (began := time.monotonic()) < deadline:
        for _ in range(50):
            os.write(to_there, b"x"), os.read(back, 1)
        bursts.append(time.monotonic() - began)
    print("ANSWER", 100 / sorted(bursts)[len(bursts) // 20], flush=True)
"""


def time_stacks(folder, pairs):
    job = Started([sys.executable, TARGETS / "collectives.py", folder, 8, 121, "sleeps"])
    try:
        job.out.until("READY")
        seconds = []
        for _ in range(pairs + 1):
            began = time.monotonic()
            output_of("stacks", "-p", job.pid)
            seconds.append(time.monotonic() - began)
    finally:
        job.kill()
    first, *warm = seconds
    print(
        f"\n`stacks` on 8 ranks: {first:.2f} s, then {statistics.median(warm):.2f} ({min(warm):.2f} to {max(warm):.2f})"
    )


def time_bystander(folder, pairs):
    """The traced job is idle, so that the two do not compete for the cores."""
    job, switcher = Started([sys.executable, TARGETS / "timed.py"]), Started([sys.executable, "-c", SWITCHER])
    try:
        job.out.until("READY")
        switcher.out.until("READY")
        plain, beside = [], []
        for _ in range(pairs):
            # The kernel turns its hooks for perf events off a second after the last is closed.
            plain += [switcher.ask() for _ in range(4)][2:]
            recording = Recording(folder / "trace", ["-p", job.pid, "--wall"]).attached()
            beside += [switcher.ask() for _ in range(4)]
            recording.stop()
    finally:
        job.kill()
        switcher.kill()
    extra_ns = 1e9 / max(beside) - 1e9 / max(plain)
    print(f"a process that switches {max(plain):,.0f} times a second: {max(plain) / max(beside):.3f}x beside --wall")
    print(f"  which is {extra_ns:.0f} ns a switch, or {extra_ns / 1e4:.2%} at 100,000 a second")


@bpf_statistics()
def time_programs(folder):
    for workload in WORKLOADS:
        target = start(workload)
        try:
            recording = Recording(folder / "trace", ["-p", target.pid, "--wall"]).attached()
            target.ask("measure 3000")
            before = program_totals(recording.pid)
            seconds = target.ask("measure 10000")["seconds"]
            share = (program_totals(recording.pid).nanoseconds - before.nanoseconds) / 1e9 / seconds
            recording.stop()
        finally:
            target.kill()
        print(f"the programs of --wall take {share:.2%} of the time of {workload}")


def run(folder, pairs):
    time_stacks(folder, pairs)
    time_programs(folder)
    time_bystander(folder, pairs)
