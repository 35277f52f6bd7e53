"""When `explain` goes on recording, and when it goes deeper."""

import functools
import time
import types
from collections import Counter

import numpy as np
import pytest
from harness import TESTS
from jobs import Block, Job, rows
from made_up import report

from tracer.cli.explaining import examiner as examiner_module
from tracer.cli.explaining.examiner import Examiner
from tracer.model.codes import Gauge

CORPUS = TESTS / "corpus/traces"
MIB = 1 << 20


@pytest.fixture
def examined(monkeypatch):
    clock = types.SimpleNamespace(seconds=0)
    monkeypatch.setattr(examiner_module, "time", types.SimpleNamespace(monotonic=lambda: clock.seconds))
    return functools.partial(_examined, clock)


def _examined(clock, path, duration=None, lag=0):
    """Lets an examiner judge a finished trace as if it were being written, with the clock set forward to each look."""
    recorder = types.SimpleNamespace(finds_holders=False, watches_containers=False, ready_at=0)
    recorder.followed, recorder.can_follow_heaps = [], True
    recorder.follow_heaps = recorder.followed.extend
    recorder.progress, said, looks = types.SimpleNamespace(rows=Counter()), [], []
    examiner = Examiner(recorder, str(path), duration, said.append)
    for seconds in range(200):
        clock.seconds, recorder.progress.seconds = seconds, max(0, seconds - lag)
        reason = examiner.update()
        if examiner.is_judging:
            looks.append(seconds)
        while examiner.is_judging:
            time.sleep(0.01)
            reason = examiner.update()
        if reason:
            examiner.close()
            return looks, recorder, said
    raise AssertionError("it never stopped")


@pytest.mark.parametrize(("name", "leaks"), [("plain_training", False), ("losses_kept", True)])
def test_an_answer_ends_the_recording_and_only_a_leak_has_its_holders_sought(examined, name, leaks):
    looks, recorder, said = examined(CORPUS / f"contended/{name}.data")
    assert (looks, said, recorder.finds_holders, recorder.watches_containers) == ([10], [], leaks, False)
    assert recorder.followed == []


def test_a_doubt_prolongs_the_recording_for_a_minute_at_most_and_says_why(examined):
    looks, _, said = examined(CORPUS / "contended/history_concatenated.data")
    assert looks == [10, 15, 20, 30, 45, 60] and said[0].startswith("going on to 15 s, as ") and len(said) == 5


def test_a_look_waits_for_a_recorder_that_is_behind_and_says_so_once(examined):
    looks, _, said = examined(CORPUS / "contended/plain_training.data", lag=8)
    assert (looks, said) == ([17], ["going on, as only 2 s of the recording have been decoded; Ctrl-C answers now"])


@pytest.mark.parametrize("lag", [0, 8])
def test_a_duration_is_kept_to(examined, lag):
    assert examined(CORPUS / "contended/history_concatenated.data", duration=4, lag=lag)[0] == [4]


def with_growing_heaps(*mebibytes):
    """Makes a job whose processes each gain so much, of 300 MiB, and keep no tensor."""
    numbers = range(1, len(mebibytes) + 1)
    blocks = [Block(at, at + 1, MIB, process=number) for at in range(5, 3000, 10) for number in numbers]
    job = Job(blocks, length=3000, chunk=100)
    times, shares = job.edges[1:], np.linspace(0, 1, len(job.edges) - 1)
    readings = [
        rows("gauges", read_ns=times, value=MIB * (300 + size * shares), process=number, gauge=Gauge.ANONYMOUS)
        for number, size in zip(numbers, mebibytes, strict=True)
    ]
    job.tables["gauges"] = np.concatenate(readings).astype(readings[0].dtype)
    return job


def test_only_the_processes_that_grow_have_their_heaps_followed(examined, tmp_path):
    _, recorder, said = examined(with_growing_heaps(0, 100, 2, 60).write(tmp_path / "job.data"))
    assert recorder.followed == [2, 4] and recorder.watches_containers and recorder.finds_holders
    assert "the heap is followed" in said[0]


def test_steady_growth_that_is_too_small_for_an_answer_has_the_heap_followed_too(examined, tmp_path):
    trace = with_growing_heaps(2).write(tmp_path / "job.data")
    looks, recorder, _ = examined(trace)
    assert (report("leaks", trace)["answer"], looks, recorder.followed) == ("no_leak", [10, 20], [1])


def test_a_heap_that_leaks_with_no_line_is_followed_for_half_a_minute_at_most(examined, tmp_path):
    job = with_growing_heaps(100)
    job.definitions.processes[1].has_heap = True
    looks, _, said = examined(job.write(tmp_path / "job.data"))
    assert looks == [10, 20, 25, 30, 40] and "has no line yet" in said[1]


@pytest.mark.parametrize(("duration", "looks", "followed"), [(15, [15], []), (35, [10, 20, 35], [1])])
def test_within_a_duration_the_heap_is_followed_if_there_is_time(examined, tmp_path, duration, looks, followed):
    seen, recorder, _ = examined(with_growing_heaps(100).write(tmp_path / "job.data"), duration)
    assert (seen, recorder.followed) == (looks, followed)
