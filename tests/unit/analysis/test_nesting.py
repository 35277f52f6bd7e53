"""A byte counts once, in the innermost block that has it. The oracle gives every byte an owner."""

from collections import Counter

import pytest
from harness import Reports
from hypothesis import given
from hypothesis import strategies as st
from synthetic import START, write_trace

from probes.events import BlockEvent
from tracer.analysis.replay.scan import LiveAt
from tracer.analysis.replay.view import Selection, View
from tracer.model.codes import Domain
from tracer.reports.commands.stat import StatReport
from tracer.store.reader import Trace

MIB = 1 << 20
# Outermost first. A block fills one slot of its domain, and its line is the domain's place here.
SLOTS = {Domain.MMAP: 32, Domain.MALLOC: 8, Domain.TENSOR: 2}
LINES = {domain: line for line, domain in enumerate(SLOTS, 1)}
ACTIONS = st.lists(st.tuples(st.sampled_from(list(SLOTS)), st.integers(0, 47)), min_size=1, max_size=60)


def history(actions):
    """Each action makes the block at an address or frees it, unless that has another inside it."""
    live, rows, moments = set(), [], []
    for domain, address in actions:
        size = SLOTS[domain]
        start = address - address % size
        if any(SLOTS[other] < size and start <= at < start + size for other, at in live):
            continue
        kind = BlockEvent.FREE if (domain, start) in live else BlockEvent.ALLOCATE
        live ^= {(domain, start)}
        rows.append((10 * len(rows) + 10, kind, 4096 + start, size, LINES[domain], 1, 0, domain))
        outermost_first = sorted(live, reverse=True)
        owners = {byte: LINES[each] for each, at in outermost_first for byte in range(at, at + SLOTS[each])}
        moments.append(Counter(owners.values()))
    return rows, moments


@given(ACTIONS, st.integers(1, 20), st.data())
def test_every_moment_and_total_has_each_byte_once(tmp_path_factory, actions, per_chunk, data):
    rows, moments = history(actions)
    first = data.draw(st.integers(0, len(rows) - 1))
    with Trace(write_trace(tmp_path_factory.mktemp("nested") / "trace", rows, per_chunk)) as trace:
        for (time, *_), expected in zip(rows, moments, strict=True):
            found = Counter()
            for line, size in LiveAt.seek(View(trace), START + time).live()[["stack", "bytes"]].tolist():
                found[line] += size
            assert found == expected
        whole = StatReport(View(trace)).json()
        later = StatReport(View(trace, Selection(START + rows[first][0] + 1))).json()
    assert whole["allocations"] == sum(row[1] == BlockEvent.ALLOCATE for row in rows)
    assert whole["live_bytes"] == moments[-1].total()
    assert whole["devices"][0]["peak_bytes"] == max(each.total() for each in moments)
    assert max((each["peak_bytes"] for each in later["devices"]), default=0) == max(m.total() for m in moments[first:])


def block(seconds, kind, address, size, line, domain, device=0):
    return int(seconds * 1e9), kind, address * MIB, size * MIB, line, 1, device, domain


@pytest.mark.parametrize(("outer", "device"), [(Domain.MALLOC, 0), (Domain.SEGMENT, 1)])
def test_tensors_that_leak_are_blamed_and_not_the_blocks_around_them(tmp_path, outer, device):
    rows = []
    for step in range(1, 61):
        rows.append(block(step, BlockEvent.ALLOCATE, 4 * step, 4, 1, outer, device))
        rows.append(block(step + 1e-6, BlockEvent.ALLOCATE, 4 * step, 4, 2, Domain.TENSOR, device))
    trace = Reports(write_trace(tmp_path / "trace", rows, 7))
    assert [site["line"] for site in trace.json("leaks")["sites"]] == [2]
    totals = trace.json("stat")
    assert (totals["allocated_bytes"], totals["live_bytes"]) == (240 * MIB, 240 * MIB)


@pytest.mark.parametrize(
    ("outer", "expected"), [(Domain.MMAP, (12 + 10 * 4, 16, 16)), (Domain.SEGMENT, (10 * 4, 0, 4))]
)
def test_tensors_that_reuse_a_block_each_count_as_allocated_and_a_segment_never_counts(tmp_path, outer, expected):
    rows = [block(1, BlockEvent.ALLOCATE, 16, 16, 1, outer, 1)]
    for step in range(2, 12):
        rows.append(block(step, BlockEvent.ALLOCATE, 16, 4, 2, Domain.TENSOR, 1))
        rows.append(block(step + 0.5, BlockEvent.FREE, 16, 4, 0, Domain.TENSOR, 1))
    trace = Reports(write_trace(tmp_path / "trace", rows, 5))
    totals = trace.json("stat")
    found = totals["allocated_bytes"], totals["live_bytes"], totals["devices"][0]["peak_bytes"]
    assert found == tuple(size * MIB for size in expected)


def test_blocks_of_another_process_or_device_are_not_inside(tmp_path):
    outer = block(1, BlockEvent.ALLOCATE, 16, 16, 1, Domain.MALLOC)
    on_gpu = block(2, BlockEvent.ALLOCATE, 16, 4, 2, Domain.TENSOR, 1)
    in_child = (3 * 10**9, BlockEvent.ALLOCATE, 16 * MIB, 2 * MIB, 3, 2)
    assert Reports(write_trace(tmp_path / "trace", [outer, on_gpu, in_child])).json("stat")["live_bytes"] == 22 * MIB
