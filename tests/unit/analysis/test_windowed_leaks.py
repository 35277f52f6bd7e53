"""The real collector's logic and the live judge, on made-up programs that are seen through windows."""

import random

import numpy as np
import pytest
from jobs import frame
from synthetic import START, as_events

from probes.events import BlockEvent
from tracer.analysis.leaks.judge import Answer
from tracer.analysis.live import Watch
from tracer.capture.blocks.lifetimes import Lifetimes
from tracer.capture.blocks.pairing import close_chunk
from tracer.model.codes import Gauge, WindowState
from tracer.model.definitions import Definitions, Frame, Origin, Process, Stack
from tracer.model.schema import BLOCKS, GAUGE, WINDOW
from tracer.model.tables import Chunk

STEP_NS, STEPS, SIZE = 10**6, 20_000, 4096


def program(chance, life_in_steps, reuses_addresses=False, keeps=lambda step: True):
    """Each step makes a temporary on line 1, and may queue a block on line 2. The queue holds `life_in_steps`."""
    free, rows, queue = [], [], []
    for step in range(STEPS):
        time = step * STEP_NS
        rows += [(time + 1, BlockEvent.ALLOCATE, SIZE, SIZE, 1), (time + STEP_NS // 2, BlockEvent.FREE, SIZE, SIZE, 0)]
        if keeps(step):
            queue.append(free.pop(chance.randrange(len(free))) if reuses_addresses and free else (step + 2) * SIZE)
            rows.append((time + STEP_NS // 2 + 1, BlockEvent.ALLOCATE, queue[-1], SIZE, 2))
        if len(queue) > life_in_steps:
            free.append(queue.pop(0))
            rows.append((time + STEP_NS - 1, BlockEvent.FREE, free[-1], SIZE, 0))
    return as_events(rows)


def new_watch(seconds):
    definitions = Definitions(frames=[frame(1), frame(2)], stacks=[Stack(), Stack((0,)), Stack((1,))])
    definitions.processes[1] = Process(100, 1, "python", "3.11", START)
    return Watch(definitions, seconds), definitions


def feed(watch, lifetimes, chunk, events, closes=False):
    lifetimes.pair(events, chunk)
    close_chunk(chunk, BLOCKS, [lifetimes.close_window(1, chunk.end_ns)] if closes else [])
    watch.add(chunk)


def through_windows(events, chance, growth_per_step, most_windows=STEPS):
    (watch, _), lifetimes, time = new_watch(60), Lifetimes(), START
    for _ in range(most_windows):
        opens = time + chance.randrange(300 * STEP_NS, 900 * STEP_NS)
        if (closes := opens + chance.randrange(30 * STEP_NS, 31 * STEP_NS)) > START + STEPS * STEP_NS:
            break
        windows = [(time, opens, 0, opens - time, 0, 0, 0, 1, WindowState.RESTING)]
        windows += [(opens, closes, 0, closes - opens, closes - opens, 0, 0, 1, WindowState.CLOSING)]
        gauges = [(closes, growth_per_step * (closes - START) // STEP_NS, 1, 0, Gauge.ANONYMOUS)]
        chunk = Chunk(time, closes, {"windows": np.array(windows, WINDOW), "gauges": np.array(gauges, GAUGE)})
        feed(watch, lifetimes, chunk, events[(events["time"] > opens) & (events["time"] < closes)], closes=True)
        time = closes
    return watch.snapshot()


def findings_of(snapshot):
    (findings,) = snapshot.findings.values()
    return findings


@pytest.mark.parametrize("seed", range(3))
def test_a_leak_is_found_at_its_rate_even_while_other_memory_grows_faster(seed):
    chance = random.Random(seed)
    snapshot = through_windows(program(chance, STEPS), chance, 10 * SIZE)
    ((place, level),) = [item for item in snapshot.levels.items() if item[1].growth]
    assert (place.stack, level.growth) == (2, pytest.approx(1000 * SIZE, rel=0.1))
    assert level.live_bytes == pytest.approx(STEPS * SIZE, rel=0.1)


@pytest.mark.parametrize("most_windows", [2, 3, 5, STEPS])
@pytest.mark.parametrize("reuses_addresses", [False, True])
@pytest.mark.parametrize("life_in_steps", [1, 10, 100, 250])
def test_blocks_that_are_freed_unseen_are_no_leak_even_while_other_memory_grows(
    life_in_steps, reuses_addresses, most_windows
):
    chance = random.Random(life_in_steps)
    snapshot = through_windows(program(chance, life_in_steps, reuses_addresses), chance, 10 * SIZE, most_windows)
    assert findings_of(snapshot).growing == []


def test_no_line_leaks_in_a_process_whose_memory_does_not_grow():
    chance = random.Random(0)
    assert findings_of(through_windows(program(chance, STEPS), chance, 0)).growing == []


@pytest.mark.parametrize("run_of_steps", [1, 100])
def test_the_interval_of_a_rate_covers_it_for_steady_and_for_bunched_leaks(run_of_steps):
    chance, trials = random.Random(0), 60
    leaking = [chance.random() < 0.3 for _ in range(STEPS)]
    events = program(chance, STEPS, keeps=lambda step: leaking[step // run_of_steps])
    rate = 1000 * SIZE * np.mean(leaking[: STEPS // run_of_steps])
    found = [findings_of(through_windows(events, chance, 10 * SIZE)).leaks for _ in range(trials)]
    covered = [leak.interval[0] <= rate <= leak.interval[1] for leaks in found for leak in leaks]
    assert len(covered) > 0.8 * trials
    assert np.mean(covered) >= 0.9


def test_a_live_history_rolls_on_and_forgets_a_leak_that_has_stopped():
    events = program(random.Random(0), STEPS, keeps=lambda step: step < STEPS // 2)
    (watch, _), lifetimes, answers = new_watch(4), Lifetimes(), []
    for start in range(START, START + STEPS * STEP_NS, 500 * STEP_NS):
        chunk = Chunk(start, start + 500 * STEP_NS)
        feed(watch, lifetimes, chunk, events[(events["time"] > start) & (events["time"] <= chunk.end_ns)])
        answers.append(findings_of(watch.snapshot()))
    assert {each.answer for each in answers[:20]} == {Answer.LEAK}
    assert [each.leaks[0].bytes_per_second for each in answers[:20]] == [pytest.approx(1000 * SIZE, rel=0.02)] * 20
    assert {each.answer for each in answers[24:]} == {Answer.NO_LEAK}


def test_a_native_frame_that_is_named_later_is_shown_by_its_name():
    watch, definitions = new_watch(4)
    definitions.frames[0] = Frame("libjob.so+0x10", None, None, Origin.NATIVE, library="libjob.so")
    watch.snapshot()
    definitions.revise(0, Frame("serve", None, None, Origin.NATIVE, library="libjob.so"))
    assert watch.snapshot().sites.frame(1).name == "serve"
