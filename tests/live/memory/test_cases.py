"""Faults from real bug reports, and loops that have none."""

import os
import re
import sys
import time
from collections import Counter
from pathlib import Path

import pytest
from conftest import TARGET_PYTHON
from harness import CASES, Started, marked_line, python_frames


def record_case(live, name, seconds=3, *arguments):
    target = live.start(CASES / f"{name}.py", 60)
    return live.record(target, "-d", seconds, *arguments).finish()


def start_fragmenting(live):
    """Starts the case with ever larger environments, until its resident memory grows.

    Whether glibc finds room for the small blocks elsewhere depends on what the heap held before.
    """
    for attempt in range(12):
        padding = {f"PADDING_{number}": "x" * (100 + 97 * number) for number in range(5 * attempt)}
        target = live.start(CASES / "heap_fragmentation.py", 60, env=os.environ | padding)
        statm, pages = Path(f"/proc/{target.pid}/statm"), []
        for _ in range(3):
            pages.append(int(statm.read_text().split()[1]))
            time.sleep(0.5)
        if pages[2] - pages[1] > 500:
            return target
        target.kill()
    pytest.fail("the heap never fragmented")


def own_rate(trace, site):
    """Works out a site's rate from its blocks, as a busy machine runs the programs more slowly."""
    place, stat = (site["file"], site["line"]), trace.json("stat")
    rows = [row for row in trace.allocations() if row["pid"] in site["pids"]]
    rows = [row for row in rows if place in [frame[:2] for frame in python_frames(row)]]
    if site["kind"] == "growing_buffer":
        rows = [row for row in rows if row["ops"] == site["ops"]]
        return 1e9 * (rows[-1]["bytes"] - rows[0]["bytes"]) / (rows[-1]["alloc_ns"] - rows[0]["alloc_ns"])
    return 1e9 * sum(row["bytes"] for row in rows if row["state"] == "live") / (stat["end_ns"] - stat["start_ns"])


GRAPH = r" -> grad_fn -> [\d,]+ nodes"
# The kind, the part of the verdict, the holder, and the bytes a second if the machine keeps up.
LEAKS = {
    "loss_keeps_graph": ("never_freed", "tensors", r"__main__\.total" + GRAPH, 20 << 19),
    "view_pins_storage": ("never_freed", "tensors", r"__main__\.vectors\[\*\]", 20 << 19),
    "kv_cache_cat": ("growing_buffer", "tensors", r"__main__\.stream\.kv", 6400 << 10),
    "gc_only_cycle": ("freed_late", None, r"<unreachable cycle> Request\.features", 50 << 18),
    "worker_shm_kept": ("never_freed", "shared", r"__main__\.targets\[\*\]", 20 << 19),
    "cycle_from_numpy": ("never_freed", "tensors", r"__main__\.samples\.<saved>\[\*\]", 20 << 19),
    "hook_keeps_outputs": ("never_freed", "tensors", r"__main__\.model\[0\]\._forward_hooks.*outputs\[\*\]", 20 << 19),
    "memoised_method": ("never_freed", "tensors", r"__main__\.Encoder\.mask\.<lru_cache>\[\*\]", 20 << 19),
    "errors_kept": ("never_freed", "tensors", r"__main__\.failures\[\*\]\.__traceback__.*\.logits", 20 << 19),
    "hidden_state_not_detached": ("never_freed", "tensors", r"__main__\.main\(\)\.hidden" + GRAPH, 20 << 19),
    "slow_consumer": ("never_freed", "tensors", r"__main__\.pending\.queue\[\*\]", 20 << 19),
    "arrays_pin_tensors": ("never_freed", "tensors", r"__main__\.results\[\*\]\['scores'\]\.base", 20 << 19),
    "buffers_wrapped_twice": ("never_freed", "tensors", r"__main__\.packets\[\*\]\[[0*]\]", 20 << 19),
}


@pytest.mark.parametrize("name", LEAKS)
def test_leaks_names_the_line_its_kind_and_its_holder(live, name):
    (kind, part, holder, most_per_second), path = LEAKS[name], CASES / f"{name}.py"
    if name == "gc_only_cycle":
        # A collection between the recording and the search for holders would free the cycles, so make those rare.
        rarely = f"import gc, runpy; gc.set_threshold(10**6); runpy.run_path({str(path)!r}, run_name='__main__')"
        target = live.ready(live.keep(Started([TARGET_PYTHON, "-c", rarely, 60])))
        trace = live.record(target, "-d", 3, "--holders").finish()
    else:
        trace = record_case(live, name, 3, "--holders")
    report = trace.json("leaks")
    (site,) = report["sites"]
    assert report["answer"] == "leak"
    line = marked_line(path, "return torch.from_numpy" if name == "cycle_from_numpy" else "# CULPRIT")
    assert (site["file"], site["line"], site["kind"]) == (str(path), line, kind)
    assert site["bytes_per_second"] == pytest.approx(own_rate(trace, site), rel=0.2)
    assert site["bytes_per_second"] < 1.15 * most_per_second
    assert re.fullmatch(holder, site["holders"][0]["path"])
    growth = report["growth"]
    assert growth.pop("total") == sum(growth.values())
    if part is not None:
        assert growth[part] > 0.4 * site["bytes_per_second"] * 3
    assert f"held by {site['holders'][0]['path']}" in trace.text("leaks")


@pytest.mark.parametrize(
    ("name", "part", "words"),
    [
        ("heap_fragmentation", "heap_free", "malloc_trim"),
        ("dataloader_cow", "workers_private", "forked worker"),
        ("python_log_grows", "heap_in_use", "Python objects"),
    ],
)
def test_growth_that_is_not_tensors_gets_its_verdict_and_no_line(live, name, part, words):
    target = start_fragmenting(live) if name == "heap_fragmentation" else live.start(CASES / f"{name}.py", 60)
    trace = live.record(target, "-d", 3).finish()
    report = trace.json("leaks")
    assert report["sites"] == []
    assert report["answer"] != "no_leak"
    assert report["growth"][part] > 0.8 * report["growth"]["total"] > 2 << 20
    assert abs(report["growth"]["tensors"]) < 0.05 * report["growth"]["total"]
    assert words in " ".join(trace.text("leaks").split())


def test_a_cycle_is_seen_to_be_freed_late_with_no_holders(live):
    (site,) = record_case(live, "gc_only_cycle", 10).json("leaks")["sites"]
    assert (site["line"], site["kind"]) == (marked_line(CASES / "gc_only_cycle.py"), "freed_late")


@pytest.mark.parametrize("options", [[], ["--no-census"]])
def test_a_full_queue_that_turns_over_is_no_leak(live, options):
    report = record_case(live, "replay_buffer", 2, *options).json("leaks")
    assert (report["answer"], report["sites"]) == ("no_leak", [])


def test_shared_memory_belongs_to_both_processes_and_counts_once(live):
    trace = record_case(live, "worker_shm_kept", 2)
    root, worker = trace.json("stat")["processes"]
    since = ["--since", f"@{worker['attached_ns']}"]
    rows = trace.allocations(*since)
    mapped = Counter(row["pid"] for row in rows if (row["source"], row["bytes"]) == ("shared", 512 << 10))
    assert mapped.keys() == {root["pid"], worker["pid"]}
    counted_twice = sum(row["bytes"] for row in rows) - trace.json("stat", *since)["allocated_bytes"]
    # The worker had a few batches ready before its probes were live.
    assert mapped[root["pid"]] - 3 <= counted_twice // (512 << 10) <= mapped[root["pid"]]


def test_peak_names_the_line_of_a_brief_temporary(live):
    trace = record_case(live, "peak_broadcast")
    assert trace.json("peak")["sites"][0]["line"] == marked_line(CASES / "peak_broadcast.py")
    assert trace.json("leaks")["sites"] == []


def test_a_leak_is_found_although_the_command_frees_it_on_exit(live):
    trace = live.launch("--", sys.executable, CASES / "view_pins_storage.py", 2).finish()
    (site,) = trace.json("leaks")["sites"]
    assert (site["line"], site["kind"]) == (marked_line(CASES / "view_pins_storage.py"), "never_freed")


@pytest.mark.parametrize("workload", ["mlp", "convnet", "transformer"])
def test_a_healthy_loop_has_no_leak_wherever_the_range_falls(live, workload):
    target = live.start("steps.py", workload)
    began = time.monotonic()
    target.ask("run 2")
    step = (time.monotonic() - began) / 2
    target.tell("run 100000000")
    trace = live.record(target, "-d", max(2, 8 * step)).finish()
    target.kill()
    # Each end of the range is moved inwards by a different sixth of a step.
    for sixth in range(6):
        since, until = sixth / 6 * step, (sixth * 5 % 6) / 6 * step
        assert trace.json("leaks", "--since", f"{since:.6f}", "--until", f"-{until:.6f}")["sites"] == []


def test_warm_up_is_no_leak(live):
    trace = live.launch("--", sys.executable, CASES / "warms_up.py", 4).finish()
    assert trace.json("peak")["bytes"] > 20 << 20
    assert trace.json("leaks")["sites"] == []
