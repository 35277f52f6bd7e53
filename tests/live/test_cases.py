"""Faults from real bug reports, and loops that have none."""

import sys
import time

import pytest
from harness import CASES, marked_line


def record_case(live, name, seconds=3, *arguments):
    target = live.start(CASES / f"{name}.py", 60)
    return live.record(target, "-d", seconds, *arguments).finish()


@pytest.mark.parametrize(
    ("name", "kind", "most_per_second"),
    [
        ("loss_keeps_graph", "never_freed", 20 * (512 << 10)),
        ("view_pins_storage", "never_freed", 20 * (512 << 10)),
        ("kv_cache_cat", "growing_buffer", 10 * (640 << 10)),
        ("worker_shm_kept", "never_freed", 20 * (512 << 10)),
    ],
)
def test_leaks_names_the_marked_line(live, name, kind, most_per_second):
    trace = record_case(live, name)
    (site,) = trace.json("leaks")["sites"]
    assert (site["file"], site["line"]) == (str(CASES / f"{name}.py"), marked_line(CASES / f"{name}.py"))
    assert site["kind"] == kind
    assert 0 < site["bytes_per_second"] < 1.1 * most_per_second
    assert "# CULPRIT" in trace.text("leaks")


def test_shared_memory_belongs_to_both_processes_and_counts_once(live):
    trace = record_case(live, "worker_shm_kept", 2)
    batches = [row for row in trace.of_size(512 << 10) if row["shared"]]
    root = trace.json("leaks")["sites"][0]["pids"][0]
    mapped = sum(row["pid"] == root for row in batches)
    assert len({row["pid"] for row in batches}) == 2
    counted_twice = sum(row["bytes"] for row in trace.allocations()) - trace.json("stat")["allocated_bytes"]
    # The worker had a few batches ready before the recording began.
    assert mapped - 3 <= counted_twice // (512 << 10) <= mapped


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
    for sixth in range(6):
        since, until = sixth / 6 * step, (sixth * 5 % 6) / 6 * step
        assert trace.json("leaks", "--since", f"{since:.6f}", "--until", f"-{until:.6f}")["sites"] == []


def test_warm_up_is_no_leak(live):
    trace = live.launch("--", sys.executable, CASES / "warms_up.py", 4).finish()
    assert trace.json("peak")["bytes"] > 20 << 20
    assert trace.json("leaks")["sites"] == []
