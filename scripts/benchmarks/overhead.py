"""Step time with each tool, as a ratio to the untraced steps just before and just after."""

import contextlib
import os
import signal
import statistics
import sys
import time
from pathlib import Path

from benchmarks.floor import bare_probes
from harness import Recording, Started, children_of

_MODES = ("", "--no-native", "--sample-bytes 512k", "--ops", "--tensors", "--cpu")
OURS = {f"record {mode}".strip(): mode.split() for mode in _MODES}
OTHERS = ["floor", "profiler", "profiler-stacks", "profiler-shapes", "memray", "memray-native", "py-spy"]
TOOLS = [*OURS, *OTHERS]
WORKLOADS = {"mlp": 500, "convnet": 1000, "transformer": 1500}  # Milliseconds for each side of a pair.


def start(workload):
    target = Started([sys.executable, Path(__file__).with_name("stepper.py"), workload])
    target.out.until("READY")
    target.ask("measure 1500")
    return target


def peak_rss(pid):
    """Of the process and of its helpers."""
    status = dict(line.split(":", 1) for line in Path(f"/proc/{pid}/status").read_text().splitlines())
    return int(status.get("VmHWM", "0").split()[0]) * 1024 + sum(map(peak_rss, children_of(pid)))


def traced(tool, target, milliseconds, folder, facts):
    if tool in OURS:
        recording = Recording(folder / "trace", ["-p", target.pid, *OURS[tool]]).attached()
        # The first stacks are learned and named in this time.
        steps = target.ask("measure 700")["steps"]
        result = target.ask(f"measure {milliseconds}")
        facts["rss"] = max(facts.get("rss", 0), peak_rss(recording.pid))
        began = time.monotonic()
        trace = recording.stop()
        # As for the profilers, though the target does not wait for it.
        result["seconds"] += time.monotonic() - began
        totals = trace.json("stat")
        events = totals["allocations"] + totals["frees"] + 2 * (totals["ops"] or 0) + (totals["samples"] or 0)
        events += 2 * (totals["tensors"] or 0)
        facts["hits"] = events / (steps + result["steps"])
        facts["lost"] = facts.get("lost", 0) + totals["lost_events"] + totals["losses"]["stacks"]
        return result
    if tool == "floor":
        with bare_probes(target.pid):
            return target.ask(f"measure {milliseconds}")
    if tool == "py-spy":
        spy = [Path(sys.executable).with_name("py-spy"), "record", "-r", 99, "-o", folder / "spy", "-p", target.pid]
        spy = Started(spy)
        spy.out.until("py-spy>")
        result = target.ask(f"measure {milliseconds}")
        spy.popen.send_signal(signal.SIGINT)
        spy.wait()
        return result
    return target.ask(f"measure {milliseconds} {tool}")


def mean_step(result):
    return result["seconds"] / result["steps"]


def run(folder, workloads, tools, pairs, stretch):
    hit_seconds = {}
    for workload in workloads:
        milliseconds = stretch * WORKLOADS[workload]
        ratios, with_stop, facts, plain = ({tool: kind() for tool in tools} for kind in (list, list, dict, list))
        with contextlib.ExitStack() as stack:
            # A profiler leaves a process changed, so the probes and the others get one each.
            targets = {}
            for _ in range(pairs):
                for tool in tools:
                    if (tool in OURS) not in targets:
                        targets[tool in OURS] = start(workload)
                        stack.callback(targets[tool in OURS].kill)
                    target = targets[tool in OURS]
                    before = target.ask(f"measure {milliseconds}")
                    during = traced(tool, target, milliseconds, folder, facts[tool])
                    after = target.ask(f"measure {milliseconds}")
                    plain[tool].append((before["median"] + after["median"]) / 2)
                    ratios[tool].append(during["median"] / plain[tool][-1])
                    with_stop[tool].append(2 * mean_step(during) / (mean_step(before) + mean_step(after)))
        step = statistics.median(value for values in plain.values() for value in values)
        print(f"\n{workload}: {step * 1e3:.2f} ms a step untraced, {pairs} pairs")
        print(" " * 30 + " median     quartiles  mean, with stop   hits  by hits  lost     RSS")
        for tool in tools:
            low, median, high = statistics.quantiles(ratios[tool], method="inclusive")
            line = f"  {tool:<28}{median:7.3f}{low:8.2f} {high:5.2f}{statistics.median(with_stop[tool]):17.2f}"
            if known := facts[tool]:
                if workload == "mlp" and tool != "record --cpu":
                    hit_seconds[tool] = (median - 1) * statistics.median(plain[tool]) / known["hits"]
                by_hits = f"{1 + known['hits'] * hit_seconds[tool] / step:9.3f}" if tool in hit_seconds else " " * 9
                line += f"{known['hits']:7.0f}{by_hits}{known['lost']:6}{known['rss'] / 1e6:5.0f} MB"
            print(line, flush=True)
    for tool, seconds in hit_seconds.items():
        print(f"one hit of `{tool}` on mlp: {seconds * 1e6:.2f} us")


def attach_times(folder):
    target = start("mlp")
    try:
        print("\nseconds from starting `record` to `attached`, from Ctrl-C to its exit, and on to the end of `leaks`")
        for tool in ("record", "record --ops", "record --tensors"):
            environment = os.environ | {"TENSORSNOOP_CACHE_DIR": str(folder / f"cache-{tool}")}
            for state in ("first time", "later", "later"):
                began = time.monotonic()
                recording = Recording(folder / "trace", ["-p", target.pid, *OURS[tool]], env=environment).attached()
                attached = time.monotonic() - began
                target.ask("measure 1000")
                began = time.monotonic()
                trace, stopped = recording.stop(), time.monotonic() - began
                trace.text("leaks")
                print(
                    f"  {tool:<18}{state:<12}{attached:6.2f}{stopped:6.2f}{time.monotonic() - began:6.2f}", flush=True
                )
    finally:
        target.kill()
