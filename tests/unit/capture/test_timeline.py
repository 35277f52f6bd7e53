"""A simulated scheduler is the oracle for the spans that are made of a thread's events."""

import random
from collections import Counter

import numpy as np
import pytest

from tracer.capture.threads.timeline import TURN, Timeline, Turn

RUNNING, RUNNABLE, BLOCKED = 1, 2, 3
MS, START = 10**6, 10**12
WORK, WAIT = 7, 8  # Stacks.


def simulate(chance, tick_ns):
    """Returns the events, the time in each state, and the end. A sample's processor time lags by up to one tick."""
    now, cpu, queued, turns, truth = START, 0, 0, [], Counter()
    for _ in range(400):
        left = chance.choice([MS // 20, 3 * MS, 25 * MS])
        truth[RUNNING] += left
        began = cpu
        while (to_sample := 10 * MS - cpu % (10 * MS)) <= left:
            now, cpu, left = now + to_sample, cpu + to_sample, left - to_sample
            turns.append((now, Turn.CLOCK, max(began, cpu - chance.randint(0, tick_ns)), queued, WORK, RUNNING))
        now, cpu, blocks = now + left + 1, cpu + left + 1, chance.random() < 0.7
        asleep, waiting = chance.choice([MS // 10, 40 * MS]), chance.choice([1000, 4 * MS])
        if blocks:
            turns.append((now, Turn.BLOCKED, cpu, queued, WAIT, BLOCKED))
        else:
            turns.append((now, Turn.PREEMPTED, cpu, queued, 0, BLOCKED))
            asleep = 0
        now, queued = now + asleep + waiting, queued + waiting
        truth.update({RUNNING: 1, BLOCKED: asleep, RUNNABLE: waiting})
    turns.append((now, Turn.EXITED, cpu, queued, 0, 0))
    return np.array(turns, TURN), truth, now


def replay(turns, edges):
    timeline = Timeline(np.array([(START, Turn.CLOCK, 0, 0, WORK, RUNNING)], TURN), START, RUNNING, RUNNABLE)
    chunks = np.split(turns, np.searchsorted(turns["time_ns"], edges[:-1]))
    return np.concatenate([timeline.advance(chunk, edge) for chunk, edge in zip(chunks, edges, strict=True)])


def times(spans):
    lengths = spans["end_ns"] - spans["start_ns"]
    return {kind: int(lengths[spans["kind"] == kind].sum()) for kind in (RUNNING, RUNNABLE, BLOCKED)}


@pytest.mark.parametrize("seed", range(10))
def test_in_one_chunk_every_state_has_exactly_its_time(seed):
    turns, truth, end_ns = simulate(random.Random(seed), tick_ns=4 * MS)
    assert times(replay(turns, [end_ns + MS])) == truth


@pytest.mark.parametrize("seed", range(10))
def test_across_chunks_the_spans_tile_the_threads_life_and_keep_their_stacks(seed):
    turns, truth, end_ns = simulate(random.Random(seed), tick_ns=4 * MS)
    spans = replay(turns, [*range(START + 500 * MS, end_ns, 500 * MS), end_ns + MS])
    assert [START, *spans["end_ns"]] == [*spans["start_ns"], end_ns]
    assert times(spans) == pytest.approx(dict(truth), abs=0.01 * (end_ns - START))
    assert {tuple(each) for each in spans[["kind", "stack"]].tolist() if each[0] != RUNNABLE} == {
        (RUNNING, WORK),
        (BLOCKED, WAIT),
    }
