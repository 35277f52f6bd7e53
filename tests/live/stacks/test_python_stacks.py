"""The interpreter's own frames are the oracle for stacks."""

import sys
import sysconfig

import pytest
from building import tool
from conftest import other_python
from harness import python_frames

VERSIONS = ["3.10", "3.11", "3.12", "3.13", "3.14", "the tests' own", "shared"]


def with_shared_libpython(folder):
    (folder / "main.c").write_text(
        "int Py_BytesMain(int, char **);\nint main(int n, char **a) { return Py_BytesMain(n, a); }"
    )
    tool("gcc", folder / "main.c", "-o", folder / "python", f"-lpython{sysconfig.get_config_var('LDVERSION')}")
    return folder / "python"


def start(bare, version):
    return bare(python=other_python(version) if version[0] == "3" else sys.executable)


def assert_stacks_equal(trace, witnessed):
    recorded = {str(row["bytes"]): python_frames(row) for row in trace.allocations()}
    assert recorded == {size: list(map(tuple, frames)) for size, frames in witnessed.items()}


@pytest.mark.parametrize("version", VERSIONS)
def test_stacks_equal_the_interpreters_even_when_code_addresses_are_reused(live, bare, version):
    target = bare(python=with_shared_libpython(live.folder)) if version == "shared" else start(bare, version)
    recording = live.record(target)
    target.ask("varied_stacks")
    answer = target.ask("short_lived_code")
    assert answer["addresses"] < 100
    assert_stacks_equal(recording.stop(), answer["witnessed"])


def test_a_stack_that_is_too_deep_is_cut_and_counted(live, bare):
    trace, witnessed = live.trace(bare(), "too_deep")
    (row,) = trace.allocations()
    assert row["stack_cut"]
    assert python_frames(row) == list(map(tuple, witnessed["1000"][:256]))
    assert "1 stacks are cut" in trace.text("report")


def test_the_last_stack_of_a_killed_process_has_its_names(live, bare):
    target = bare()
    recording = live.record(target)
    target.tell("allocate_and_die 4321")
    trace = recording.finish()
    (row,) = trace.allocations()
    assert row["state"] == "live"
    assert [name for _, _, name in python_frames(row)] == [
        "last_words",
        "allocate_and_die",
        "serve",
        "<module>",
    ]
    assert "killed by SIGKILL" in trace.text("peak")


@pytest.mark.parametrize(("version", "named"), [("3.9", "Python 3.9"), ("3.13t", "free-threaded Python 3.13")])
def test_an_unknown_python_is_named_and_recorded_without_its_stacks(live, bare, version, named):
    target = start(bare, version)
    recording = live.record(target)
    target.ask("hold 3 777")
    trace = recording.stop()
    assert recording.err.rest().count(named) == 1
    assert [python_frames(row) for row in trace.of_size(777)] == [[]] * 3
    assert named in trace.text("leaks")
