"""torch.profiler is the oracle for blocks and ops."""

from collections import Counter, defaultdict

import pytest
from harness import TARGETS, marked_line, python_frames

from probes.layouts import Hook
from symbolizer.elf import ElfFile
from tracer.target.probing.ops import NODE, OpSearch


def dispatched(names):
    """Counts the ops among the profiler's events. Autograd nodes and Python bindings have no namespace or several."""
    return Counter(name for name in names if name.count("::") == 1)


@pytest.mark.parametrize("workload", ["mlp", "convnet", "transformer", "boxed", "errors"])
def test_every_block_and_op_equals_the_profilers(live, workload):
    target = live.start("steps.py", workload)
    trace, profiled = live.trace(target, "profile 2", "--ops")

    blocks = trace.allocations()
    changes = [(row["alloc_ns"], row["address"], row["bytes"]) for row in blocks]
    changes += [(row["free_ns"], row["address"], -row["bytes"]) for row in blocks if row["free_ns"]]
    assert blocks
    assert [[address, size] for _, address, size in sorted(changes)] == profiled["memory"]
    ops = trace.events("op")
    assert Counter(op["name"] for op in ops) == dispatched(profiled["ops"])
    assert all(op["end_ns"] > op["start_ns"] for op in ops)
    assert not any(trace.json("stat")["losses"].values())

    # The profiler sends ops down a slower path. The usual one must give the same.
    plain, _ = live.trace(target, "run 2", "--ops")
    ops = plain.events("op")
    assert Counter(op["name"] for op in ops) == dispatched(profiled["ops"])
    assert all(op["end_ns"] for op in ops)
    assert [row["bytes"] for row in plain.allocations()] == [row["bytes"] for row in blocks]


def test_an_allocation_carries_the_ops_that_enclose_it_in_time(live):
    trace, _ = live.trace(live.start("steps.py", "mlp"), "run 2", "--ops")
    ops = sorted(trace.events("op"), key=lambda op: op["start_ns"])
    blocks = trace.allocations()
    for row in blocks:
        assert row["ops"] == [op["name"] for op in ops if op["start_ns"] < row["alloc_ns"] < op["end_ns"]]
    assert ["aten::linear", "aten::addmm"] in [row["ops"] for row in blocks]


def test_self_time_is_total_time_less_that_of_the_ops_inside(live):
    trace, _ = live.trace(live.start("steps.py", "mlp"), "run 3", "--ops")
    expected, enclosing = defaultdict(Counter), []
    for op in sorted(trace.events("op"), key=lambda op: op["start_ns"]):
        took = op["end_ns"] - op["start_ns"]
        enclosing = [*enclosing[: op["depth"]], op["name"]]
        expected[op["name"]].update(calls=1, self_ns=took, total_ns=took)
        if op["depth"]:
            expected[enclosing[-2]]["self_ns"] -= took
    reported = {row.pop("name"): row for row in trace.json("report")["ops"]}
    assert reported.keys() == expected.keys()
    for name, row in reported.items():
        assert row == pytest.approx(dict(expected[name]), abs=500)


def test_a_custom_op_encloses_the_ops_of_its_python_kernel(live):
    trace, _ = live.trace(live.start("steps.py", "boxed"), "run 1", "--ops")
    (row,) = [row for row in trace.of_size(256) if row["ops"] == ["tests::double", "aten::mul"]]
    assert python_frames(row)[0][2] == "double"


def test_an_op_that_raised_is_in_no_later_chain(live):
    trace, _ = live.trace(live.start("steps.py", "errors"), "run 5", "--ops")
    raised = Counter(op["name"] for op in trace.events("op") if op["raised"])
    assert raised == {"aten::linear": 5, "aten::matmul": 5, "aten::mm": 10}
    assert [row["ops"] for row in trace.of_size(77 * 8)] == [["aten::empty"]] * 10


def test_the_cpu_allocators_failure_is_recorded_with_its_line(live):
    trace, message = live.trace(live.start("steps.py", "errors"), "exhaust")
    assert "can't allocate memory" in message
    (failure,) = trace.json("stat")["out_of_memory"]
    assert (failure["device"], failure["bytes"]) == ("cpu", 1 << 50)
    assert failure["line"] == marked_line(TARGETS / "steps.py", "# TOO MUCH")
    assert "out of memory: 1.0 PiB" in trace.text("leaks")


def test_every_op_has_a_real_name_and_emulated_sites(live, torch_folder):
    with ElfFile.open(f"{torch_folder}/lib/libtorch_cpu.so") as elf:
        search = OpSearch(elf)
        known = live.start("steps.py", "errors").ask("op_names")
        while (sites := search.result()) is None:
            pass
        opcodes = {elf.read(probe.offset, 2) for probe in sites.probes}
    entries, exits = ({p.op for p in sites.probes if p.hook is site} for site in (Hook.OP_ENTRY, Hook.OP_EXIT))
    assert not sites.warnings
    assert entries == exits
    assert len(entries) > 1500
    assert entries - {None, NODE} <= set(known)
    # The kernel emulates these x86-64 instructions, and single-steps any other. They are push, jcc, call and jmp.
    pushes, jumps = range(0x50, 0x58), [*range(0x70, 0x80), 0xE8, 0xE9, 0xEB]
    for first, second in opcodes:
        two_bytes = (first == 0x41 and second in pushes) or (first == 0x0F and second >> 4 == 8)
        assert first in pushes or first in jumps or two_bytes
