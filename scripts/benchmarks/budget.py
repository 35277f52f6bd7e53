"""Prints what a trace under `--budget 1%` says of its own cost, and how much of the work it saw."""

import statistics
import threading

from benchmarks.twins import start
from harness import Recording

from tracer.target.process.live import LiveProcess
from tracer.target.pytorch.census import take_census


def mean_step(result):
    return result["seconds"] / result["steps"]


def census_cost(target):
    """Returns the time that a process loses to one census after another, as a share of the time spent reading."""
    process, stop, shares = LiveProcess(target.pid), threading.Event(), []

    def read():
        while not stop.is_set():
            take_census(process, stop.is_set)

    for _ in range(5):
        before = target.ask("measure 1000")
        process.reading_ns = 0
        reader = threading.Thread(target=read)
        stop.clear()
        reader.start()
        during = target.ask("measure 1000")
        stop.set()
        reader.join()
        shares.append((during["seconds"] - during["steps"] * mean_step(before)) / (process.reading_ns / 1e9))
    return statistics.median(shares)


def run(folder, workloads, recordings, seconds):
    print(f"\n--budget 1%, {recordings} recordings of {seconds} s: the trace's own account")
    for workload in workloads:
        target, accounts = start(workload), []
        try:
            for _ in range(recordings):
                recording = Recording(folder / "trace", ["-p", target.pid, "--budget", "1%"]).attached()
                target.ask(f"measure {seconds * 1000}")
                accounts.append(recording.stop().json("stat")["budget"])
            overhead, coverage = (statistics.mean(each[key] for each in accounts) for key in ("overhead", "coverage"))
            hits = sum(each["processes"][0]["hits"] for each in accounts)
            cost = sum(each["processes"][0]["cost_ns"] for each in accounts) / hits / 1e3
            line = (
                f"  {workload:<12} by hits {1 + overhead:.4f} ({cost:.2f} us a hit, all told), coverage {coverage:.1%}"
            )
            print(f"{line}; a census costs it {census_cost(target):.0%} of the time read", flush=True)
        finally:
            target.kill()
