"""Measures the step time under each tool, as a ratio to that of an untraced twin."""

import contextlib
import functools
import os
import signal
import statistics
import sys
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks.floor import empty_probes
from benchmarks.twins import ON_A_GPU, ratio, start, twins_of
from harness import Recording, Started, children_of, output_of

from tracer.target.heap.snapshot import snapshot_of
from tracer.target.holders import find_holders
from tracer.target.process.live import LiveProcess

_MODES = ("", "--no-native", "--sample-bytes 512k", "--heap", "--ops", "--tensors", "--cpu", "--wall")
OURS = {f"record {mode}".strip(): mode.split() for mode in _MODES}
# A twin works for half of the clock's time, so budgets and py-spy's rate, which go by the clock, are halved.
OURS["record --heap"] += ["--heap-budget", "5%"]
OURS["record --budget 1%"] = ["--budget", "0.5%"]
OURS["record --heap --budget 1%"] = ["--heap", "--budget", "0.5%"]
_FIRST_SECOND = "record --budget 1%, first second"
OURS[_FIRST_SECOND] = OURS["record --budget 1%"]
OURS["record --device cuda"] = ["--device", "cuda"]
IN_PROCESS = ["profiler", "profiler-stacks", "profiler-shapes", "memray", "memray-native", "history"]
_FLOORS = {"floor": False, "floor --tensors": True}  # Whether each has the probes of --tensors.
# `explain` has no option for its budget, so this code halves the constant before it runs the command.
_HALF_EXPLAIN = "from tracer.cli import main; from tracer.cli.explaining import live; live.BUDGET /= 2; {}main.main()"
# The second follows the heap from the start, as `explain` does once it has seen that grow.
_EXPLAINS = {
    "explain": _HALF_EXPLAIN.format(""),
    "explain, heap": _HALF_EXPLAIN.format("import functools as f; live.Options = f.partial(live.Options, heap=True); "),
}
# These are timed from their start, with no warm-up, for so many seconds. Two of those are one of a twin's work.
_COLD_SECONDS = {_FIRST_SECOND: 2} | dict.fromkeys(_EXPLAINS, 21)
_SEARCH = "explain, holders"
TOOLS = ["control", *_FLOORS, *OURS, *_EXPLAINS, _SEARCH, "py-spy", *IN_PROCESS]
_ONLY_ON_A_GPU = {"record --device cuda", "history"}
_ONLY_ON_THE_CPU = {"memray", "memray-native"}
# The seconds of each half of a round.
WORKLOADS = {"mlp": 2, "convnet": 2, "transformer": 3, "generation": 3, ON_A_GPU: 2}


def peak_rss(pid):
    """Sums the peak RSS of a process and its helpers."""
    status = dict(line.split(":", 1) for line in Path(f"/proc/{pid}/status").read_text().splitlines())
    return int(status.get("VmHWM", "0").split()[0]) * 1024 + sum(map(peak_rss, children_of(pid)))


def await_first_link(recording):
    """The recorder links its tracepoints shortly before any probe, and says `attached` only after the first hits."""
    while recording.popen.poll() is None:
        with contextlib.suppress(FileNotFoundError):
            if any("bpf_link" in os.readlink(path) for path in Path(f"/proc/{recording.pid}/fd").iterdir()):
                return
        time.sleep(0.002)


@contextlib.contextmanager
def searching_for_holders(pid):
    """Repeats without a pause the two searches that `explain` makes once, at its end, when it has found a leak."""
    should_stop = threading.Event()

    def search():
        with contextlib.closing(LiveProcess(pid)) as process:
            while not should_stop.is_set():
                find_holders(process)
                with snapshot_of(process):
                    pass

    with ThreadPoolExecutor(1) as thread:
        searching = thread.submit(search)
        try:
            yield
        finally:
            should_stop.set()
        searching.result()


@contextlib.contextmanager
def attached(tool, folder, facts, target):
    """Keeps a tool on the target, and then notes in `facts` what the tool itself used and lost."""
    if tool in OURS:
        recording = Recording(folder / "trace", ["-p", target.pid, *OURS[tool]])
        if tool == _FIRST_SECOND:
            await_first_link(recording)
        else:
            recording.attached()
        yield
        facts["rss"] = max(facts["rss"], peak_rss(recording.pid))
        totals = recording.stop().json("stat")
        facts["lost"] += totals["lost_events"] + totals["losses"]["stacks"]
    elif tool in _EXPLAINS:
        arguments = ["explain", "-d", 20, "-o", folder / "trace", "-p", target.pid]
        explaining = Started([sys.executable, "-c", _EXPLAINS[tool], *arguments])
        yield
        assert explaining.wait() == 0, explaining.err.rest()
    elif tool == _SEARCH:
        with searching_for_holders(target.pid):
            yield
    elif tool in _FLOORS:
        with empty_probes(target.pid, _FLOORS[tool]):
            yield
    elif tool == "py-spy":
        py_spy = Path(sys.executable).with_name("py-spy")
        spy = Started([py_spy, "record", "-r", 50, "-o", folder / "spy", "-p", target.pid])
        spy.out.until("py-spy>")
        yield
        spy.popen.send_signal(signal.SIGINT)
        spy.wait()
    elif tool in IN_PROCESS:
        target.ask(f"begin {tool}")
        yield
        facts.update(target.ask("end"))
    else:
        yield


def measure(folder, workload, tools, rounds, stretch):
    """The tools take turns, round by round, so that a slow minute does not fall on one of them."""
    times, facts = {tool: [] for tool in tools}, {tool: Counter() for tool in tools}
    with twins_of(workload) as twins:
        for _ in range(rounds):
            for tool in tools:
                attach = functools.partial(attached, tool, folder, facts[tool])
                seconds = _COLD_SECONDS.get(tool, stretch * WORKLOADS[workload])
                times[tool].append(twins.round(attach, seconds, is_cold=tool in _COLD_SECONDS))
    for tool in tools:
        halves, known = [half for each in times[tool] for half in each], facts[tool]
        step_ms = 1e3 * statistics.mean(half.plain for half in halves)
        line = f"  {tool:<34}{ratio(times[tool])!s:<24} of {step_ms:.2f} ms"
        if tool in OURS:
            line += f"; {known['lost']} lost, {known['rss'] / 1e6:.0f} MB"
        elif tool in IN_PROCESS:
            line += f"; {1e3 * known['stop_seconds'] / known['steps']:.2f} ms more for each step when it stops"
        print(line, flush=True)


def run(folder, workloads, tools, rounds, stretch):
    for workload in workloads:
        print(f"\n{workload}: the ratio of mean step times, and its 95% interval, from {rounds} rounds")
        left_out = _ONLY_ON_THE_CPU if workload == ON_A_GPU else _ONLY_ON_A_GPU
        # A profiler leaves a process changed, so those that run inside it get twins of their own.
        for is_inside in (False, True):
            if chosen := [tool for tool in tools if (tool in IN_PROCESS) == is_inside and tool not in left_out]:
                measure(folder, workload, chosen, rounds, stretch)


def attach_times(folder):
    target = start("mlp")
    try:
        print("\nseconds from starting `record` to `attached`, from Ctrl-C to its exit, and on to the end of `leaks`")
        for tool in ("record", "record --ops", "record --tensors"):
            environment = os.environ | {"TENSORSNOOP_CACHE_DIR": str(folder / f"cache-{tool}")}
            for state in ("first time", "later", "later"):
                began = time.monotonic()
                recording = Recording(folder / "trace", ["-p", target.pid, *OURS[tool]], env=environment).attached()
                to_attach = time.monotonic() - began
                target.ask("measure 1000")
                began = time.monotonic()
                trace = recording.stop()
                to_exit = time.monotonic() - began
                output_of("leaks", "-i", trace.path)
                to_answer = time.monotonic() - began
                print(f"  {tool:<18}{state:<12}{to_attach:6.2f}{to_exit:6.2f}{to_answer:6.2f}", flush=True)
    finally:
        target.kill()
