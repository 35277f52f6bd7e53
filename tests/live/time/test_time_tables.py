"""Time by op and by line, for pools of threads and for ranks."""

import pytest
from harness import CASES, TARGETS, marked_line

TIMED = TARGETS / "timed.py"


def test_a_pools_threads_are_charged_to_the_op_and_the_line_that_they_work_for(live):
    trace, used = live.trace(live.start("timed.py"), "two_ops 2500", "--cpu", "-F", 499)
    profile = trace.json("report")["cpu"]
    ops = {each["name"]: each["total_ns"] / 1e9 for each in profile["ops"]}
    lines = {each["line"]: each["self_ns"] / 1e9 for each in profile["lines"] if each["file"] == str(TIMED)}
    for op, seconds in used.items():
        line = marked_line(TIMED, f"# {op.removeprefix('aten::').upper()}")
        assert (ops[op], lines[line]) == pytest.approx((seconds, seconds), rel=0.15)
    by_thread = trace.json("report", "--sort", "thread")["cpu"]["ops"]
    assert len({each["tid"] for each in by_thread if each["name"] == "aten::lgamma"}) == 2


def test_collectives_are_ops_as_in_the_profiler(live):
    trace, counts = live.trace(live.start("profiled_collectives.py", live.folder), "profile", "--ops")
    ours = {each["name"]: each["calls"] for each in trace.json("report")["ops"] if each["name"].startswith("c10d::")}
    assert ours == counts and len(counts) >= 4


def test_ranks_that_have_no_rank_variable_are_told_apart_in_the_time_tables(live):
    trace = live.record(live.start(CASES / "straggler.py", 600), "--ops", "--cpu", "-d", 2).finish()
    report = trace.json("report", "--sort", "rank")
    calls = {each["rank"]: each["calls"] for each in report["ops"] if each["name"] == "c10d::allreduce_"}
    assert calls.keys() == {0, 1} and abs(calls[0] - calls[1]) <= 1
    assert {each["rank"] for each in report["cpu"]["lines"]} == {0, 1}
