import os
import re
import signal
import time
from collections import Counter

from conftest import TARGET_PYTHON
from harness import TARGETS, Reports, Started, code_of, free_port, marked_line


def sizes_by_pid(trace):
    found = {}
    for row in trace.allocations():
        found.setdefault(row["pid"], set()).add(row["bytes"])
    return found


def until_followed(trace: Reports, count):
    deadline = time.monotonic() + 60
    while len(trace.json("stat")["processes"]) < count:
        assert time.monotonic() < deadline


def test_a_child_forked_while_recording_is_traced_and_its_gap_stated(live, bare):
    target = bare()
    recording = live.record(target)
    child = target.ask("fork 3333")
    target.ask(f"wait_for {child}")
    trace = recording.stop()
    assert sizes_by_pid(trace) == {child: {3333}}
    assert trace.allocations()[0]["stack"][-1]["name"]
    totals = trace.json("stat")
    assert [gap["pid"] for gap in totals["gaps"]] == [child]
    assert [(p["ending"], p["status"]) for p in totals["processes"] if p["pid"] == child] == [("exit", 7)]


def test_children_and_grandchildren_from_before_and_after_are_traced(live, bare):
    target = bare()
    before = target.ask("spawn")
    grandchild = int(target.ask("ask_child spawn").split()[1])
    recording = live.record(target)
    target.ask("ask_child allocate 101")
    target.ask("ask_child ask_child allocate 102")
    after = target.ask("spawn")
    until_followed(recording.trace, 4)
    target.ask("ask_child allocate 103")
    trace = recording.stop()
    assert sizes_by_pid(trace) == {before: {101}, grandchild: {102}, after: {103}}
    assert [row["bytes"] for row in trace.allocations("--pid", grandchild)] == [102]


def test_an_exec_begins_a_new_program_under_the_same_pid(live, bare):
    target = bare()
    recording = live.record(target)
    target.ask("allocate 201")
    target.tell("become_anew")
    live.ready(target)
    until_followed(recording.trace, 2)
    target.ask("allocate 202")
    trace = recording.stop()
    assert sizes_by_pid(trace) == {target.pid: {201, 202}}
    assert trace.json("peak")["bytes"] == 202
    assert [process["ending"] for process in trace.json("stat")["processes"]] == ["exec", None]


def test_only_the_target_has_breakpoints_and_only_while_it_is_recorded(live, bare):
    target, bystander = bare(), bare()
    pristine = code_of(target.pid, "libc10.so")
    recording = live.record(target)
    bystander.ask("allocate 301")
    assert code_of(target.pid, "libc10.so") != pristine
    assert code_of(bystander.pid, "libc10.so") == pristine
    assert recording.stop().allocations() == []
    assert code_of(target.pid, "libc10.so") == pristine


def test_with_no_follow_a_child_is_left_with_no_breakpoint(live, bare):
    target = bare()
    pristine = code_of(target.pid, "libc10.so")
    recording = live.record(target, "--no-follow")
    child = target.ask("fork 3333")
    os.kill(child, signal.SIGSTOP)
    deadline = time.monotonic() + 30
    while code_of(child, "libc10.so") != pristine:
        assert time.monotonic() < deadline
    assert code_of(target.pid, "libc10.so") != pristine
    os.kill(child, signal.SIGCONT)
    target.ask(f"wait_for {child}")
    target.ask("allocate 401")
    assert sizes_by_pid(recording.stop()) == {target.pid: {401}}


def test_ranks_and_their_workers_are_named_and_the_odd_rank_stands_out(live, tmp_path):
    torchrun = [TARGET_PYTHON, "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    environment = os.environ | {"START": str(tmp_path / "start"), "GLOO_SOCKET_IFNAME": "lo"}
    job = live.ready(
        live.keep(Started([*torchrun, f"--master-port={free_port()}", TARGETS / "ranks.py"], env=environment))
    )
    recording = live.record(job)
    (tmp_path / "start").touch()
    try:
        job.out.until("DONE")
        trace = recording.stop()
    finally:
        # The ranks are in process groups of their own, and torchrun ends them.
        job.popen.terminate()
        job.wait()
    totals = trace.json("stat")
    roles = Counter((each["role"], each["rank"]) for each in totals["processes"])
    assert roles.pop(("worker", 0)) + roles.pop(("worker", 1)) + totals["losses"]["processes"] == 8
    assert roles == {("launcher", None): 1, ("rank", 0): 1, ("rank", 1): 1}
    assert len(re.findall(r"[234] x +\d+ +[01] +worker", trace.text("stat"))) == 2
    rows = trace.json("report", "--sort", "role,rank")["rows"]
    assert sorted((row["role"], row["rank"]) for row in rows) == [
        ("rank", 0),
        ("rank", 1),
        ("worker", 0),
        ("worker", 1),
    ]
    assert "rank 1 stands out: it has" in trace.text("report", "--sort", "rank")
    (site,) = trace.json("leaks")["sites"]
    assert site["line"] == marked_line(TARGETS / "ranks.py", "# KEPT")
    assert f"in process {site['pids'][0]} (rank 1)" in trace.text("leaks")
