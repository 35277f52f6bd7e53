"""Replays what was recorded of the slow and the stuck programs of the corpus. The healthy ran beside busy loops."""

import random

import numpy as np
import pytest
from corpus import timing
from corpus.examining import fault_in
from harness import TESTS
from jobs import answer, call

from tracer.analysis.time.step_times import time_before
from tracer.model.schema import LAYOUTS

SAVED = {path.stem: path for path in (TESTS / "corpus/traces/time").iterdir()}


@pytest.mark.parametrize("name", timing.programs())
def test_each_program_has_its_cause_and_its_line_first_and_its_twin_has_no_finding(name):
    command = "stacks" if SAVED[name].suffix == ".stacks" else "report"
    assert fault_in(name, answer(command, [SAVED[name]])["findings"]) is None


@pytest.mark.parametrize("seed", range(10))
def test_in_any_range_the_parts_of_each_thread_and_each_step_add_up(seed):
    chance = random.Random(seed)
    trace = chance.choice(sorted(path for path in SAVED.values() if path.suffix == ".data"))
    since = chance.uniform(0, 5)
    stretch = "--since", f"{since:.3f}", "--until", f"{since + chance.choice([0, 0.001, 0.5, 3]):.3f}"
    report = answer("report", [trace], *stretch)
    for each in report["wall"]["threads"]:
        assert each["running_ns"] + each["runnable_ns"] + each["blocked_ns"] == each["wall_ns"]
        assert each["wall_ns"] <= report["end_ns"] - report["start_ns"]
    for step in (step for loop in answer("steps", [trace], *stretch)["wall"] for step in loop["steps"]):
        assert sum(step["split"].values()) == step["end_ns"] - step["start_ns"]
    assert call("report", "-g", "-i", trace, *stretch).exit_code == call("steps", "-i", trace, *stretch).exit_code == 0


@pytest.mark.parametrize("seed", range(10))
def test_the_time_before_a_moment_is_that_of_the_spans_cut_there(seed):
    edges = np.sort(np.random.default_rng(seed).choice(100, 20, replace=False))
    spans = np.zeros(10, LAYOUTS["spans"])
    spans["start_ns"], spans["end_ns"] = edges[::2], edges[1::2]
    expected = [np.clip(moment - edges[::2], 0, np.diff(edges)[::2]).sum() for moment in range(101)]
    assert time_before(spans, np.arange(101)).tolist() == expected
