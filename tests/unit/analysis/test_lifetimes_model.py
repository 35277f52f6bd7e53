"""Pairing, the file and the analyses, against a model that handles one event at a time."""

from collections import Counter
from unittest import mock

import pytest
from hypothesis import given
from hypothesis import strategies as st
from synthetic import PID, START, write_trace

from probes.events import BlockEvent
from tracer.analysis.memory.peak import find_peak
from tracer.analysis.memory.totals import find_totals
from tracer.analysis.memory.usage import UsageByKey
from tracer.analysis.replay.events import events
from tracer.analysis.replay.scan import scan
from tracer.analysis.replay.view import Selection, View
from tracer.model.codes import State
from tracer.model.schema import OPEN
from tracer.store import writer
from tracer.store.reader import Trace

KINDS = [BlockEvent.ALLOCATE] * 4 + [BlockEvent.FREE] * 3 + [BlockEvent.LOST_FREE]
EVENT = st.tuples(
    st.sampled_from(KINDS),
    st.integers(1, 5),
    st.integers(1, 999),
    st.integers(1, 4),
    st.integers(1, 2),
    st.integers(0, 1),
)
STREAMS = st.lists(EVENT, min_size=20, max_size=150).map(
    lambda rows: [(10 * order, *row) for order, row in enumerate(rows, 1)]
)
MOMENTS = st.integers(START, START + 1600)


def model(rows):
    blocks, live, older = [], {}, []
    for time, kind, address, size, line, process, device in rows:
        if block := live.pop((process, device, address), None):
            block.update(end_ns=START + time, state=State.FREED if kind == BlockEvent.FREE else State.UNKNOWN)
        elif kind == BlockEvent.FREE:
            older.append(START + time)
        if kind == BlockEvent.ALLOCATE:
            block = {"id": len(blocks) + 1, "alloc_ns": START + time, "end_ns": OPEN, "state": State.LIVE}
            blocks.append(block | {"bytes": size, "stack": line, "process": process, "device": device})
            live[process, device, address] = blocks[-1]
    return blocks, older


def live_at(blocks, time):
    return [block for block in blocks if block["alloc_ns"] <= time < block["end_ns"]]


def listed(view, like):
    return [{key: row[key].item() for key in like} for chunk in events(view) for row in chunk["allocations"]]


@pytest.fixture(scope="module")
def record(tmp_path_factory):
    path = tmp_path_factory.mktemp("model") / "trace"
    with mock.patch.object(writer, "CHECKPOINT_ROWS", 1200):
        yield lambda rows, per_chunk, **options: Trace(write_trace(path, rows, per_chunk, 2000, **options))


@given(STREAMS, st.integers(1, 60), MOMENTS, MOMENTS, st.sampled_from([(), (PID,)]))
def test_any_range_agrees_with_the_model(record, rows, per_chunk, one, other, pids):
    since, until = sorted((one, other))
    blocks, older = model(rows)
    blocks = [block for block in blocks if not pids or block["process"] == 1]
    made = [block for block in blocks if since <= block["alloc_ns"] <= until]
    with record(rows, per_chunk) as trace:
        view = View(trace, Selection(since, until, pids=pids))
        assert listed(view, blocks[0] if blocks else ()) == made

        totals = find_totals(view)
        assert totals.overall("allocated_bytes") == sum(block["bytes"] for block in made)
        assert totals.overall("live_bytes") == sum(block["bytes"] for block in live_at(blocks, until))
        if not pids:
            assert totals.rows["older_frees"] == sum(since <= time <= until for time in older)

        by_line = Counter()
        for block in made:
            by_line[block["stack"]] += block["bytes"]
        scan(view, usage := UsageByKey(view, ["site"]))
        assert {u.key["site"].line: u.sums["bytes"] for u in usage.result()} == by_line

        peak = find_peak(view)
        levels = [
            sum(block["bytes"] for block in live_at(blocks, time) if block["device"] == device)
            for time in [since, *(block["alloc_ns"] for block in made)]
            for device in (0, 1)
        ]
        # A block that ends at the very start of the range was live as it began.
        if not any(block["end_ns"] == since for block in blocks):
            assert peak.bytes == max(levels) == peak.live["bytes"].sum()
        assert trace.damage is None


@given(STREAMS)
def test_a_rotated_file_has_every_block_that_was_live_since_its_start(record, rows):
    rows = [(time // 10 + 200 * lap, *rest) for lap in range(8) for time, *rest in rows]
    blocks, _ = model(rows)
    with record(rows, 3, max_size=6000) as trace:
        assert trace.start_ns > START
        assert trace.size <= 6000
        assert listed(View(trace), blocks[0] if blocks else ()) == [b for b in blocks if b["end_ns"] > trace.start_ns]
