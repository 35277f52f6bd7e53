"""The slow-down under `--budget 1%`, by the trace's own account and by long interleaved pairs."""

import statistics
import threading

from benchmarks.overhead import mean_step, start
from harness import Recording

from tracer.target.process.live import LiveProcess
from tracer.target.pytorch.census import take_census


def census_cost(target):
    """What a process loses while its memory is read without a pause, as a share of the time spent reading."""
    process, stop, shares = LiveProcess(target.pid), threading.Event(), []

    def read():
        while not stop.is_set():
            take_census(process, stop.is_set)

    for _ in range(5):
        before, process.reading_ns, reader = target.ask("measure 1000"), 0, threading.Thread(target=read)
        stop.clear()
        reader.start()
        during = target.ask("measure 1000")
        stop.set()
        reader.join()
        shares.append((during["seconds"] - during["steps"] * mean_step(before)) / (process.reading_ns / 1e9))
    return statistics.median(shares)


def run(folder, workloads, pairs, seconds):
    print(f"\n--budget 1%, {pairs} pairs of {seconds} s: mean step time, and the trace's own account")
    for workload in workloads:
        target, ratios, accounts = start(workload), [], []
        try:
            before = target.ask(f"measure {seconds * 500}")
            for _ in range(pairs):
                recording = Recording(folder / "trace", ["-p", target.pid, "--budget", "1%"]).attached()
                during = target.ask(f"measure {seconds * 1000}")
                accounts.append(recording.stop().json("stat")["budget"])
                after = target.ask(f"measure {seconds * 500}")
                ratios.append(2 * mean_step(during) / (mean_step(before) + mean_step(after)))
                before = after
            overhead, coverage = (statistics.mean(each[key] for each in accounts) for key in ("overhead", "coverage"))
            line = f"  {workload:<12} pairs {statistics.median(ratios):.3f} ({min(ratios):.3f}-{max(ratios):.3f})"
            hits = sum(each["processes"][0]["hits"] for each in accounts)
            cost = sum(each["processes"][0]["cost_ns"] for each in accounts) / hits / 1e3
            line += f", by hits {1 + overhead:.4f} ({cost:.2f} us a hit, all told), coverage {coverage:.1%}"
            print(f"{line}; a census costs it {census_cost(target):.0%} of the time read", flush=True)
        finally:
            target.kill()
