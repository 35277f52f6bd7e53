"""Replays recordings of the corpus's slow and stuck programs, and of their healthy twins beside busy loops."""

import random

import pytest
from corpus import timing
from corpus.examining import fault_in
from harness import TESTS
from jobs import answer, call

SAVED = {path.stem: path for path in (TESTS / "corpus/traces/time").iterdir()}


@pytest.mark.parametrize("name", timing.programs())
def test_each_program_has_its_cause_and_its_line_first_and_its_twin_has_no_finding(name):
    command = "stacks" if SAVED[name].suffix == ".stacks" else "report"
    assert fault_in(name, answer(command, [SAVED[name]])["findings"]) is None


def check_sums(trace, *filters):
    """Asserts that the parts of each thread's time and of each step add up, and returns the threads and the steps."""
    report = answer("report", [trace], *filters)
    threads = report["wall"]["threads"]
    for each in threads:
        assert each["running_ns"] + each["runnable_ns"] + each["blocked_ns"] == each["wall_ns"]
        assert each["wall_ns"] <= report["end_ns"] - report["start_ns"]
    steps = [step for loop in answer("steps", [trace], *filters)["wall"] for step in loop["steps"]]
    for step in steps:
        assert sum(step["split"].values()) == step["end_ns"] - step["start_ns"]
    return threads, steps


def test_in_a_whole_recording_the_parts_of_each_thread_and_each_step_add_up():
    threads, steps = check_sums(SAVED["one_rank_logs_histograms"])
    assert threads and steps


@pytest.mark.parametrize("seed", range(10))
def test_in_any_range_the_parts_of_each_thread_and_each_step_add_up(seed):
    """A short range may have no step, and an empty one has no thread."""
    chance = random.Random(seed)
    trace = chance.choice(sorted(path for path in SAVED.values() if path.suffix == ".data"))
    since = chance.uniform(0, 5)
    stretch = "--since", f"{since:.3f}", "--until", f"{since + chance.choice([0, 0.001, 0.5, 3]):.3f}"
    check_sums(trace, *stretch)
    assert call("report", "-g", "-i", trace, *stretch).exit_code == call("steps", "-i", trace, *stretch).exit_code == 0
