"""The tracebacks that Inductor keeps for its ops."""

import contextlib
import traceback

import pytest
from conftest import other_python
from harness import Started
from hypothesis import given
from hypothesis import strategies as st

from tracer.target.objects.types import Types
from tracer.target.process.interpreter import find_interpreter
from tracer.target.process.live import LiveProcess
from tracer.target.process.memory_copy import MemoryCopy
from tracer.target.process.pages import Pages
from tracer.target.pytorch.inductor import function_name, parse_traceback, read_line_maps

FRAMES = st.tuples(
    st.text("ab ,é/", max_size=20).map("/{}.py".format),
    st.integers(1, 100_000),
    st.sampled_from(["forward", "<lambda>", "in_at_3"]),
    st.sampled_from(["x = f(x)", """'File "a", line 1, in b'""", "return (", ""]),
)


@given(st.lists(FRAMES, max_size=3))
def test_frames_are_read_back_from_what_python_prints(frames):
    parsed = parse_traceback("".join(traceback.format_list(frames)))
    assert [(each.file, each.line, each.name, each.source) for each in parsed] == frames


@given(st.text(' File"line,in\n0123456789'))
def test_any_text_is_parsed_without_an_error(text):
    assert all(each.file in text for each in parse_traceback(text))


def test_a_resumed_function_has_the_users_name():
    assert function_name("torch_dynamo_resume_in_block_at_24") == "block"
    assert function_name("torch_dynamo_resume_in_look_at_2_at_24") == "look_at_2"
    assert function_name("look_at_2") == "look_at_2"


# The tests of real compiled code run under one Python only, so this imitates Inductor's cache for the others.
LIKE_INDUCTOR = """
import json, sys, types
stack = f'  File "{json.__file__}", line 5, in loads\\n    text\\n'
class PyCodeCache:
    linemaps = {"/good.py": [(7, 70_000), (None, stack)], "/known.py": [], "/unsorted.py": [(9, 8), (stack, stack)]}
    linemaps |= {"/not_ints.py": [("7",), (stack,)], "/no_list.py": 3, 4: []}
cache = sys.modules["torch._inductor.codecache"] = types.ModuleType("codecache")
cache.PyCodeCache = PyCodeCache
print("READY", json.__file__, flush=True)
input()
"""


@pytest.mark.parametrize("version", ["3.10", "3.11", "3.12", "3.13", "3.14"])
def test_line_maps_are_read_from_each_python_and_unsound_ones_are_empty(version):
    target = Started([other_python(version), "-c", LIKE_INDUCTOR])
    try:
        file = target.out.until("READY")
        with contextlib.closing(LiveProcess(target.pid)) as process, contextlib.closing(Pages(process)) as pages:
            maps = read_line_maps(Types(MemoryCopy(pages), find_interpreter(process, pages.mappings)), {"/known.py"})
    finally:
        target.kill()
    good = [(7, ()), (70_000, (("loads", file, 5, "text"),))]
    assert maps.ops == {"/good.py": good, "/unsorted.py": [], "/not_ints.py": [], "/no_list.py": []}
    assert file in maps.imported["__init__.py"]
