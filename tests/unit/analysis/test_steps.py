"""Loops of made-up allocations, cut anywhere."""

from hypothesis import given
from hypothesis import strategies as st
from synthetic import from_lifetimes, write_trace

from tracer.analysis.replay.view import View
from tracer.analysis.time.steps import find_loops
from tracer.store.reader import Trace


def loops_of(folder, lines, leaking=None):
    lifetimes = [
        (at / 1000, None if line == leaking else (at + 0.5) / 1000, 100 * line, line) for at, line in enumerate(lines)
    ]
    with Trace(write_trace(folder / "trace", from_lifetimes(lifetimes), per_chunk=37)) as trace:
        return find_loops(View(trace))


@given(st.lists(st.integers(1, 6), min_size=3, max_size=5), st.integers(6, 30), st.integers(0, 9), st.integers(0, 9))
def test_each_iteration_is_a_step_whatever_its_inner_loops(tmp_path_factory, repeats, steps, head, tail):
    body = [2, *(line for line, count in enumerate(repeats, 3) for _ in range(count)), 8]
    lines = (body * steps)[head % len(body) : len(body) * steps - tail % len(body)]
    (loop,) = loops_of(tmp_path_factory.mktemp("steps"), [1, 1, 1, 1, *lines], leaking=8)
    assert steps - 3 <= len(loop.steps) < steps
    assert loop.stack == 2
    for step in loop.steps:
        assert (step["allocations"], step["allocated_bytes"], step["growth_bytes"]) == (len(body), 100 * sum(body), 800)
    assert loop.steps["peak_bytes"][-1] - loop.steps["peak_bytes"][0] == 800 * (len(loop.steps) - 1)


def test_logging_every_tenth_step_is_not_taken_for_the_loop(tmp_path):
    (loop,) = loops_of(tmp_path, ([2, 3, 3, 3, 4, 4, 5] * 10 + [9]) * 8)
    assert len(loop.steps) == 79


def test_a_program_with_no_loop_has_no_steps(tmp_path):
    assert loops_of(tmp_path, [1, 2, 3, 4, 5, 6, 7]) == []
