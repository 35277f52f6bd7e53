"""The example of docs/how-it-works.md records a library of its own, with no change to any other file."""

import sys

import pytest
from building import tool
from elftools.elf.elffile import ELFFile
from harness import TARGETS, TESTS, code_of, eventually, marked_line, python_frames

import tensorsnoop

MIB = 1 << 20
USER = TARGETS / "arena_user.py"


def breakpoints(pid, library):
    """Counts the words in which a process's copy of the library's code differs from the file."""
    with open(library, "rb") as file:
        code = next(each for each in ELFFile(file).iter_segments("PT_LOAD") if each["p_flags"] & 1).data()
    return len({at // 4 for at, (a, b) in enumerate(zip(code, code_of(pid, library.name), strict=False)) if a != b})


@pytest.fixture(scope="module", params=["before", "after"])
def recorded(module_live, tmp_path_factory, request):
    """The library is loaded before the recording begins, or after."""
    library = tmp_path_factory.mktemp("arena") / "libarena.so"
    tool("gcc", "-O1", "-shared", "-fPIC", TARGETS / "arena.c", "-o", library)
    target = module_live.start(USER.name)
    if request.param == "before":
        target.ask(f"load {library}")
    recording = module_live.record(target, command=[sys.executable, TESTS / "example_source"])
    target.ask(f"load {library}")
    eventually(lambda: breakpoints(target.pid, library) == 4)
    waited = target.ask("work")
    return recording.stop(), waited


def test_its_blocks_have_stacks_and_lifetimes(recorded):
    trace, _ = recorded
    found = [(row["bytes"] // MIB, python_frames(row)[0][1], row["state"]) for row in trace.allocations()]
    lines = [marked_line(USER, mark) for mark in ("FREED", "OUTER", "INNER", "BESIDE")]
    assert found == list(zip((1, 8, 3, 1), lines, ("freed", "live", "live", "freed"), strict=True))


def test_a_tensor_inside_its_block_counts_once(recorded):
    peak = recorded[0].json("peak")
    assert peak["bytes"] == 9 * MIB
    by_line = {site["line"]: site["bytes"] for site in peak["sites"]}
    assert by_line == {
        marked_line(USER, mark): size * MIB for mark, size in (("OUTER", 5), ("INNER", 3), ("BESIDE", 1))
    }


def test_its_waits_are_spans(recorded):
    trace, (before, after) = recorded
    with tensorsnoop.open(trace.path) as opened:
        [(kind, line, start, end)] = opened.sql("SELECT kind, line, start_ns, end_ns FROM spans").fetchall()
    assert (kind, line) == ("arena wait", marked_line(USER, "WAIT"))
    assert before <= start <= end - 20_000_000 <= end <= after
