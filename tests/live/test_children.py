import time

from harness import Reports, code_of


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
