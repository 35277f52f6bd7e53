"""The rules about hangs on made-up jobs, and the reading of saved stacks as other tools deliver them."""

import json
import random

import pytest
from harness import assert_refused, run

from tracer.cli.saved_stacks import read_saved
from tracer.model.definitions import Frame, Origin
from tracer.model.threads import Collective, Group, JobState, ProcessState, ThreadState, Wait
from tracer.reports.commands.stacks import StacksReport

SECOND = 10**9


def thread(tid, wait, line, **facts):
    stack = [Frame("train", "/job/train.py", line, Origin.USER, "x = f()")]
    return ThreadState(tid, "python", wait, stack, **{"unchanged_ns": SECOND} | facts)


def group(ranks, issued, pending=None, age=10, gap=0.1, name="0"):
    last = [
        Collective(n, "all_reduce", (4,), round((age + gap * (issued - n)) * SECOND), True)
        for n in range(issued - 4, issued + 1)
    ]
    if pending:
        last[-1] = Collective(issued, pending, (4,), last[-1].age_ns, False)
    return Group(name, list(ranks), last)


def rank(number, lead, *groups, **facts):
    facts |= {"groups": list(groups), "has_flight_recorder": True, "watched_ns": SECOND}
    return ProcessState(100 + number, 1, "node", "python", "rank", number, [lead], **facts)


def with_late_rank(count, late, lead, call="all_reduce", **timing):
    ranks = range(count)
    return JobState(
        [
            rank(n, lead, group(ranks, 120, **timing))
            if n == late
            else rank(n, thread(100 + n, Wait.COLLECTIVE, 12), group(ranks, 121, call, **timing))
            for n in ranks
        ]
    )


def findings(job):
    return StacksReport(job).json()["findings"]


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
def test_a_wait_that_may_be_in_order_is_no_hang(lead, details):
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


@pytest.fixture
def hosts():
    """Returns the lines that each of two hosts printed."""
    processes = with_late_rank(4, 3, thread(103, Wait.IO, 40)).processes
    return [
        json.dumps(StacksReport(JobState(each)).json(), indent=1).split("\n") for each in (processes[:2], processes[2:])
    ]


def interleaved(hosts, label):
    lines = [(at, label.format(number) + line) for number, own in enumerate(hosts) for at, line in enumerate(own)]
    return "\n".join(line for _, line in sorted(lines))


DELIVERIES = {
    "one after another": lambda hosts: "\n".join(hosts[0] + hosts[1]),
    "srun --label": lambda hosts: interleaved(hosts, " {}: "),
    "pdsh": lambda hosts: "pdsh@login: node9: ssh exited with exit code 255\n" + interleaved(hosts, "gpu-{}.lab: "),
    "kubectl exec -t": lambda hosts: "\r\n".join(['Defaulted container "a" out of: a, b', *hosts[0], *hosts[1], ""]),
    "jq -c": lambda hosts: "\ufeff" + "\n".join(json.dumps(json.loads("".join(each))) for each in hosts),
    "twice": lambda hosts: "\n".join(hosts[0] + hosts[1] + hosts[0]),
}


@pytest.mark.parametrize("how", DELIVERIES)
def test_saved_stacks_give_the_same_diagnosis_however_they_were_collected(hosts, tmp_path, how):
    (path := tmp_path / "stacks").write_text(DELIVERIES[how](hosts), newline="")
    assert findings(read_saved([str(path)])) == findings(with_late_rank(4, 3, thread(103, Wait.IO, 40)))


def test_what_cannot_be_merged_is_refused_with_the_cause(hosts, tmp_path):
    assert_refused(run("stacks", "-i", "-", input=interleaved(hosts, "")), "mixed up", "--label")
    assert_refused(run("stacks", "-i", "-", input="\n".join(hosts[0][:30])), "cut short")
    assert_refused(run("stacks", "-i", "-", input="# 1 process and 2 threads\n"), "no output of `stacks --json`")
    assert_refused(run("stacks", "-i", tmp_path / "missing"), "No such file")
    assert_refused(run("stacks", "-p", 1, "-i", "-"), "give either", status=2)


def test_names_in_saved_stacks_reach_the_terminal_as_text(hosts):
    printed = run("stacks", "-i", "-", input="\n".join(hosts[0] + hosts[1]).replace("train", "\\u001b[2J\\n")).stdout
    assert "\x1b" not in printed and "\\x1b[2J\\n" in printed
