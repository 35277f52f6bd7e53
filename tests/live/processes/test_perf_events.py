"""These tests force perf-event uprobes, the fallback for kernels without a sound uprobe_multi."""

import contextlib
import os
from collections import Counter
from pathlib import Path

import pytest
from harness import code_of, names, python_frames, run


@pytest.fixture(autouse=True)
def without_multi_links(monkeypatch):
    monkeypatch.setenv("TENSORSNOOP_UPROBES", "perf-event")


def links_of(pid):
    kinds = []
    for name in os.listdir(f"/proc/{pid}/fdinfo"):
        with contextlib.suppress(FileNotFoundError), open(f"/proc/{pid}/fdinfo/{name}") as info:
            kinds += [line.split()[1] for line in info if line.startswith("link_type:")]
    return Counter(kinds)


def test_blocks_and_op_counts_equal_the_profilers_from_a_dozen_sites(live):
    target = live.start("steps.py", "mlp")
    pristine = code_of(target.pid, "libc10.so")
    recording = live.record(target, "--ops")
    links = links_of(recording.pid)
    profiled = target.ask("profile 2")
    trace = recording.stop()
    assert "uprobe_multi" not in links
    sites_for_gpus = 20 if "libtorch_cuda" in Path(f"/proc/{target.pid}/maps").read_text() else 0
    assert 0 < links["perf"] <= 12 + sites_for_gpus
    assert code_of(target.pid, "libc10.so") == pristine

    rows, ops = trace.allocations(), trace.events("op")
    assert [[row["address"], row["bytes"]] for row in rows] == [each for each in profiled["memory"] if each[1] > 0]
    assert ["aten::linear", "aten::addmm"] in [row["ops"] for row in rows]
    assert Counter(op["name"] for op in ops) == Counter(name for name in profiled["ops"] if name.count("::") == 1)
    assert {op["end_ns"] for op in ops} == {None}
    assert "ops have no end times" in trace.text("report")


def test_a_pattern_chooses_among_the_ops_that_the_one_site_sees(live):
    target = live.start("steps.py", "mlp")
    trace, _ = live.trace(target, "run 2", "--ops-matching", "mm$")
    wanted = [name for name in target.ask("profile 2")["ops"] if name in ("aten::mm", "aten::addmm")]
    assert Counter(op["name"] for op in trace.events("op")) == Counter(wanted)


def test_threads_and_children_are_covered_and_bystanders_are_not(live, bare):
    target, bystander = bare(), bare()
    recording = live.record(target)
    tids = target.ask("side_by_side 4 10")
    bystander.ask("allocate 801")
    child = target.ask("fork 802")
    target.ask(f"wait_for {child}")
    rows = recording.stop().allocations()
    expected = {(target.pid, tid, 7000 + number) for number, tid in enumerate(tids)} | {(child, child, 802)}
    assert {(row["pid"], row["tid"], row["bytes"]) for row in rows} == expected
    assert all(python_frames(row) for row in rows)


def test_no_stack_is_lost_while_a_tight_loop_is_learned(live):
    trace, _ = live.trace(live.start("steps.py", "mlp"), "run 150")
    stacks = [names(row) for row in trace.allocations("--native")]
    step = len(stacks) // 150
    assert step > 0
    assert not any(trace.json("stat")["losses"].values())
    assert stacks == stacks[-step:] * 150


def test_no_stack_is_lost_when_64_new_threads_allocate_at_once(live, bare):
    report = live.trace(bare(), "side_by_side 64 2000")[0].json("stat")
    assert (report["allocations"], any(report["losses"].values())) == (128_000, False)


def test_doctor_says_what_is_missing(live):
    result = run("doctor")
    assert result.returncode == 0
    assert "no end times" in result.stdout
