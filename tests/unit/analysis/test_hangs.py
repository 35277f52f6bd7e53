"""The rules that find the cause of a hang, on made-up jobs."""

import random

import pytest
from hung_jobs import SECOND, findings, group, rank, thread, with_late_rank

from tracer.model.threads import JobState, ProcessState, Wait
from tracer.reports.commands.stacks import StacksReport


@pytest.mark.parametrize("seed", range(20))
def test_whichever_rank_is_late_is_the_one_that_is_blamed(seed):
    chance = random.Random(seed)
    count = chance.randint(2, 40)
    job = with_late_rank(count, late := chance.randrange(count), thread(100 + late, Wait.IO, 40))
    chance.shuffle(job.processes)
    assert [(each["rank"], each["line"]) for each in findings(job)] == [(late, 40)]


def test_the_diagnosis_reads_as_a_sentence():
    assert findings(with_late_rank(8, 7, thread(107, Wait.IO, 40)))[0]["summary"] == (
        "ranks 0-6 wait in all_reduce #121 at /job/train.py:12; "
        "rank 7 has issued 120, and is at /job/train.py:40, waiting for I/O"
    )


@pytest.mark.parametrize(
    ("lead", "details"),
    [
        (thread(101, None, 40, cpu_ns=SECOND), {}),
        (thread(101, Wait.IO, 40, unchanged_ns=0), {}),
        (thread(101, Wait.IO, 40), {"gap": 8}),
        (thread(101, Wait.IO, 40), {"age": 0.2}),
        (thread(101, Wait.IO, 40), {"call": "broadcast", "age": 3600}),
    ],
    ids=["in a long op", "moving", "as slow as in every step", "just now", "an idle server"],
)
def test_a_wait_that_may_be_normal_is_no_hang(lead, details):
    assert findings(with_late_rank(2, 1, lead, **details)) == []


def test_a_wait_is_followed_through_another_group_to_the_rank_that_is_stuck():
    job = JobState(
        [
            rank(0, thread(100, Wait.COLLECTIVE, 12), group([0, 1], 9, "all_reduce", name="1")),
            rank(
                1, thread(101, Wait.COLLECTIVE, 13), group([0, 1], 8, name="1"), group([1, 2], 7, "barrier", name="2")
            ),
            rank(2, thread(102, Wait.LOCK, 40), group([1, 2], 6, name="2")),
        ]
    )
    assert [(each["rank"], each["line"]) for each in findings(job)] == [(2, 40)]


def test_a_rank_that_was_not_read_is_dead_only_if_its_launcher_has_too_few():
    job = with_late_rank(4, 3, thread(103, Wait.IO, 40))
    del job.processes[3]
    report = StacksReport(job).json()
    assert report["findings"] == [] and "rank 3 was not among" in report["notes"][0]
    for each in job.processes:
        each.local_ranks = 4
    job.processes.append(ProcessState(1, 0, "node", "torchrun", "launcher", None, [thread(1, Wait.SLEEP, 1)]))
    assert "rank 3 has died" in findings(job)[0]["summary"]


def test_a_lock_is_a_hang_only_if_no_thread_can_release_it():
    waiter = thread(1, Wait.LOCK, 5, can_wake=False)
    for other, causes in ((thread(2, Wait.SLEEP, 9), []), (thread(2, Wait.LOCK, 9, can_wake=False), ["hang"])):
        job = JobState([ProcessState(1, 0, "node", "python", "main", None, [waiter, other])])
        assert [each["cause"] for each in findings(job)] == causes
