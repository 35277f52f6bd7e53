import json
import subprocess

import pytest
from conftest import other_python
from harness import TESTS
from hypothesis import given
from hypothesis import strategies as st

from symbolizer.cpython.code import Code

DUMP = """
import argparse, asyncio.base_events, json, typing
def walk(code):
    yield [code.co_firstlineno, code.co_linetable.hex(), list(code.co_lines())]
    for constant in code.co_consts:
        if hasattr(constant, "co_lines"):
            yield from walk(constant)
modules = (argparse, asyncio.base_events, typing)
print(json.dumps([row for m in modules for row in walk(compile(open(m.__file__).read(), "", "exec"))]))
"""
BYTECODE = 4096


@pytest.mark.parametrize("minor", range(10, 15))
def test_every_instructions_line_equals_co_lines(minor):
    tables = json.loads(subprocess.check_output([other_python(f"3.{minor}"), "-c", DUMP]))
    assert len(tables) > 300
    for first_line, table, ranges in tables:
        code = Code(minor, "", "", first_line, bytes.fromhex(table), BYTECODE, 0)
        for start, end, line in ranges:
            assert {code.line(BYTECODE + offset) for offset in range(start, end, 2)} <= {line}


@given(st.binary(max_size=64), st.sampled_from([10, 11]), st.integers(0, 200))
def test_any_bytes_give_a_line_or_none(table, minor, offset):
    assert isinstance(Code(minor, "", "", 1, table, BYTECODE, 0).line(BYTECODE + offset), int | None)


def test_the_layouts_are_those_of_the_real_headers():
    pythons = [other_python(f"3.{minor}") for minor in range(10, 15)]
    generated = json.loads(subprocess.check_output([TESTS.parent / "scripts/generate-python-layouts", *pythons]))
    stored = json.loads((TESTS.parent / "symbolizer/cpython/layouts.json").read_text())
    # These move between patch releases, and are read from the process where they do.
    for layouts in (generated, stored):
        for version in ("3.13", "3.14"):
            del layouts[version]["PyInterpreterState.threads.head"]
            del layouts[version]["PyInterpreterState.gc"]
            del layouts[version]["_PyRuntimeState.interpreters.main"]
    assert generated == stored
