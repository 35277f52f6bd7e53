"""The tracebacks that Inductor keeps for its ops."""

import traceback

from hypothesis import given
from hypothesis import strategies as st

from tracer.target.pytorch.inductor import function_name, parse_traceback

FRAMES = st.tuples(
    st.from_regex(r"/[a-z ,é/]{1,20}\.py", fullmatch=True),
    st.integers(1, 100_000),
    st.sampled_from(["forward", "<lambda>", "in_at_3"]),
    st.sampled_from(["x = f(x)", 'File "a", line 1, in b'.join("''"), "return (", ""]),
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
