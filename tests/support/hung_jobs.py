"""Makes up the threads, collectives and ranks that `stacks` reads from a distributed job."""

from tracer.model.definitions import Frame, Origin
from tracer.model.threads import Collective, Group, JobState, ProcessState, ThreadState, Wait
from tracer.reports.commands.stacks import StacksReport

SECOND = 10**9


def thread(tid, wait, line, **facts):
    stack = [Frame("train", "/job/train.py", line, Origin.USER, "x = f()")]
    return ThreadState(tid, "python", wait, stack, **{"unchanged_ns": SECOND} | facts)


def group(ranks, issued, pending=None, age=10, gap=0.1, name="0"):
    """Makes a group with five collectives. The newest is `age` seconds old, and `pending` names it if unfinished."""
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
    """Makes a job whose ranks all wait in collective 121, except rank `late`, whose thread is `lead`."""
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
