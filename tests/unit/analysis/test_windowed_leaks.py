"""The real collector's logic and the real ledger, on made-up programs that are seen through windows."""

import random

import numpy as np
import pytest
from synthetic import START, as_events

from probes.events import BlockEvent
from tracer.analysis.leaks.ledger import Ledger
from tracer.capture.blocks.lifetimes import Lifetimes
from tracer.capture.blocks.pairing import close_chunk
from tracer.model.codes import Gauge, WindowState
from tracer.model.lifetimes import LiveRows
from tracer.model.schema import BLOCKS, GAUGE, WINDOW
from tracer.model.tables import Chunk, estimated_bytes

STEP_NS, STEPS, SIZE = 10**6, 20_000, 4096


def program(chance, life_in_steps, reuses_addresses):
    """Each step makes a temporary on line 1, and on line 2 a block that lives for so long."""
    free, rows, queue = [], [], []
    for step in range(STEPS):
        time = step * STEP_NS
        address = free.pop(chance.randrange(len(free))) if reuses_addresses and free else (step + 2) * SIZE
        queue.append(address)
        rows += [(time + 1, BlockEvent.ALLOCATE, SIZE, SIZE, 1), (time + 2, BlockEvent.ALLOCATE, address, SIZE, 2)]
        rows.append((time + STEP_NS // 2, BlockEvent.FREE, SIZE, 0, 0))
        if len(queue) > life_in_steps:
            free.append(queue.pop(0))
            rows.append((time + STEP_NS - 1, BlockEvent.FREE, free[-1], 0, 0))
    return as_events(rows)


def kept_bytes_by_line(events, chance, growth_per_step):
    ledger, live, lifetimes, time = Ledger(), LiveRows(), Lifetimes(), START
    while (opens := time + chance.randrange(300, 900) * STEP_NS + chance.randrange(STEP_NS)) < START + (
        STEPS - 50
    ) * STEP_NS:
        closes = opens + 30 * STEP_NS + chance.randrange(STEP_NS)
        seen = events[(events["time"] > opens) & (events["time"] < closes)]
        chunk = Chunk(time, closes)
        lifetimes.pair(seen, chunk)
        close_chunk(chunk, BLOCKS, [lifetimes.close_window(1, closes)])
        net = 2 * len(chunk["allocations"]) - len(seen)
        chunk.tables |= {
            "windows": np.array(
                [(opens, closes, 0, closes - time, closes - opens, len(seen), net, 1, WindowState.CLOSING)], WINDOW
            ),
            "gauges": np.array([(closes, growth_per_step * (closes - START) // STEP_NS, 1, 0, Gauge.ANONYMOUS)], GAUGE),
        }
        ledger.add(chunk, live.advance(chunk["allocations"], chunk["endings"]))
        time = closes
    kept = ledger.kept(live.rows(), np.arange(3))
    return {line: int(estimated_bytes(kept[kept["stack"] == line]).sum()) for line in set(kept["stack"].tolist())}


@pytest.mark.parametrize("seed", range(3))
def test_a_leak_is_found_at_its_rate_even_while_other_memory_grows_faster(seed):
    chance = random.Random(seed)
    found = kept_bytes_by_line(program(chance, STEPS, False), chance, 10 * SIZE)
    assert found == {2: pytest.approx(STEPS * SIZE, rel=0.1)}


@pytest.mark.parametrize("reuses_addresses", [False, True])
@pytest.mark.parametrize("life_in_steps", [1, 10, 100, 250])
def test_blocks_that_are_freed_unseen_are_no_leak_even_while_other_memory_grows(life_in_steps, reuses_addresses):
    chance = random.Random(life_in_steps)
    assert kept_bytes_by_line(program(chance, life_in_steps, reuses_addresses), chance, 10 * SIZE) == {}


def test_nothing_is_kept_in_a_process_that_does_not_grow():
    chance = random.Random(0)
    assert kept_bytes_by_line(program(chance, STEPS, False), chance, 0) == {}
