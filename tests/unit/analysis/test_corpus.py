"""Replays recordings of the accuracy corpus, and holds the judge to the scores that docs/accuracy.md promises."""

import functools
import random
from pathlib import Path

import pytest
from corpus.scoring import Result, scores
from jobs import answer, printed

TRACES = Path(__file__).parents[2] / "corpus/traces"


@functools.cache
def results(condition):
    traces = sorted((TRACES / condition).glob("*.data"))
    assert len(traces) >= 15
    return [Result.of(trace) for trace in traces]


def shares(condition):
    return {name: count / max(1, among) for name, (count, among) in scores(results(condition)).items()}


def faults(condition):
    return {each.name: each.fault for each in results(condition) if each.fault}


def test_recordings_of_15_seconds_get_the_right_answer_line_and_rate():
    found = shares("contended")
    assert (found["healthy, called a leak"], found["leaks, called no leak"]) == (0, 0), faults("contended")
    assert found["undecided"] <= 0.1, faults("contended")
    assert found["right line first"] >= 0.95, faults("contended")
    assert found["rate within tolerance"] == 1, faults("contended")


def test_recordings_under_a_budget_raise_no_false_alarm_and_find_the_leaks():
    found = shares("budget")
    assert found["healthy, called a leak"] == 0, faults("budget")
    assert found["right line first"] >= 0.9, faults("budget")


def test_recordings_of_the_heap_that_had_few_scans_are_undecided_and_never_wrong():
    found = shares("heap")
    assert (found["healthy, called a leak"], found["leaks, called no leak"]) == (0, 0), faults("heap")
    assert found["right line first"] == found["leaks found"] > 0 and found["rate within tolerance"] == 1


@pytest.mark.parametrize("condition", ["contended", "budget"])
def test_the_headline_agrees_with_the_list_and_a_healthy_job_gets_no_advice(condition):
    for each in results(condition):
        report = each.report
        leaks = [site for site in report["sites"] if site["kind"] not in ("levelled_off", "freed_late")]
        if leaks:
            assert report["answer"] == "leak", each.name
        listed = sum(
            site["growth_bytes"] for site in leaks if site["bytes_per_second"] > site["object_bytes_per_second"]
        )
        if listed:
            assert report["growth"]["tensors"] >= listed / 2, each.name
        if each.truth["label"] == "healthy":
            words = printed("leaks", "-i", TRACES / condition / f"{each.name}.data")
            assert not any(advice in words for advice in ("jemalloc", "--heap", "DataLoader")), each.name


@pytest.mark.parametrize("seed", range(20))
def test_any_range_of_a_recording_has_an_answer_whose_parts_add_up(seed):
    chance = random.Random(seed)
    trace = chance.choice(sorted((TRACES / chance.choice(["contended", "budget"])).glob("*.data")))
    since, length = chance.uniform(0, 15), chance.choice([0, 0.001, 0.1, 3])
    report = answer("leaks", [trace], "--since", f"{since:.3f}", "--until", f"{since + length:.3f}")
    if growth := report["growth"]:
        total = growth.pop("total")
        assert total == sum(growth.values())
    if length == 0:
        assert report["answer"] == "undecided"
