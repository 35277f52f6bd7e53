"""The collector and its sources, fed the bytes of the kernel's rings."""

import contextlib
import enum
import math
import struct

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from saved_rings import Replayed, ring_bytes

from probes import layouts
from probes.events import BLOCK_EVENT, POOL_BITS, BlockEvent, EventType
from probes.layouts import Detail
from tracer.capture import collector
from tracer.capture.bpf.ring import DetailRing
from tracer.capture.processes.tree import End
from tracer.capture.sources.blocks import Blocks
from tracer.capture.sources.cpu_samples import SAMPLE_EVENT, CpuSamples, SampleEvent
from tracer.model.codes import Domain, State
from tracer.model.schema import OPEN


@contextlib.contextmanager
def replaying(**options):
    replayed = Replayed([Blocks, CpuSamples], **options)
    replayed.first, replayed.second = replayed.begin(1, 10), replayed.begin(2, 10)
    with contextlib.closing(replayed.collector):
        yield replayed


@pytest.fixture
def job():
    with replaying() as replayed:
        yield replayed


def allocate(job, time, address, size=64, **fields):
    return job.event(BLOCK_EVENT, BlockEvent.ALLOCATE, time, address=address, size=size, **fields)


def free(job, time, address, **fields):
    return job.event(BLOCK_EVENT, BlockEvent.FREE, time, address=address, **fields)


def test_each_type_of_event_reaches_its_own_source(job):
    sample = job.event(SAMPLE_EVENT, SampleEvent.CLOCK, 30, process=2, tid=7)
    refusal = job.event(BLOCK_EVENT, BlockEvent.OUT_OF_MEMORY, 50, size=1 << 40)
    job.feed(ring_bytes([allocate(job, 20, 4096), sample, free(job, 40, 4096), refusal]))
    assert job.lifetimes() == [(4096, 64, 20, 40, State.FREED)]
    assert job.rows("samples", "time_ns", "process", "tid") == [(30, 2, 7)]
    assert job.rows("out_of_memory", "time_ns", "bytes") == [(50, 1 << 40)]


def test_the_order_of_the_ring_overrules_the_clock(job):
    job.feed(ring_bytes([allocate(job, 20, 4096), free(job, 90, 4096), allocate(job, 80, 4096, 128)]))
    assert job.lifetimes() == [(4096, 64, 20, 90, State.FREED), (4096, 128, 91, OPEN, State.LIVE)]


@given(st.lists(st.integers(0, 1000)), st.integers(0, 1000))
def test_times_are_nudged_no_more_than_order_needs(times, after):
    expected = []
    for time in times:
        expected.append(max(time, (expected[-1] if expected else after) + 1))
    assert collector.strictly_rising(np.array(times, np.int64), after).tolist() == expected


def test_a_free_ends_only_a_block_of_its_own_process_and_domain(job):
    malloc = Domain.MALLOC << POOL_BITS
    blocks = [
        allocate(job, 20, 4096, 1, pool=malloc),
        allocate(job, 21, 4096, 2),
        allocate(job, 22, 4096, 3, process=2),
    ]
    job.feed(ring_bytes([*blocks, free(job, 30, 4096)]))
    expected = [(Domain.MALLOC, OPEN), (Domain.TENSOR, 30), (Domain.TENSOR, OPEN)]
    assert job.rows("allocations", "domain", "end_ns") == expected


def test_events_of_a_process_that_is_not_traced_are_dropped(job):
    job.feed(ring_bytes([allocate(job, 20, 4096, process=3), allocate(job, 30, 8192)]))
    assert job.rows("allocations", "address") == [(8192,)]


def test_a_process_ends_after_the_events_that_it_left_in_the_ring(job):
    job.collector.end(job.first, End(101, 35, "signal", 9))
    job.feed(ring_bytes([allocate(job, 20, 4096), allocate(job, 30, 8192, process=2)]))
    assert job.lifetimes() == [(4096, 64, 20, 35, State.LIVE), (8192, 64, 30, OPEN, State.LIVE)]
    [ended] = job.chunks[-1].ended.values()
    assert (ended.pid, ended.end_ns, ended.ending, ended.status) == (101, 35, "signal", 9)
    assert list(job.capture.processes) == [2]


def test_a_free_that_found_the_ring_full_ends_its_block_and_is_counted(job):
    key, times = np.zeros(1, layouts.BLOCK_KEY), np.array([(25, 25)], layouts.LOST_FREE)
    key["address"], key["process"] = 4096, 1
    job.programs.maps["lost_frees"][key.tobytes()] = times.tobytes()
    job.count("frees", 1)
    job.feed(ring_bytes([allocate(job, 20, 4096), allocate(job, 30, 8192)]))
    assert job.lifetimes() == [(4096, 64, 20, 25, State.UNKNOWN), (8192, 64, 30, OPEN, State.LIVE)]
    assert job.capture.definitions.recording.losses == {"frees": 1}


def test_a_free_that_could_not_even_be_remembered_leaves_no_block_looking_live(job):
    job.count("unplaced_frees", 1)
    job.feed(ring_bytes([allocate(job, 20, 4096), allocate(job, 30, 8192, process=2)]), last=True)
    assert [state for *_, state in job.lifetimes()] == [State.UNKNOWN] * 2


def test_details_reach_every_handler_of_their_kind(job):
    thread = np.array([(Detail.THREAD, 1, 7, b"loader")], layouts.THREAD_RECORD).tobytes()
    seen = []
    job.capture.on(Detail.THREAD, seen.append)
    job.feed(details=ring_bytes([struct.pack("I", 999), thread]))
    assert (seen, job.capture.definitions.threads) == ([thread], {(1, 7): "loader"})


def test_chunks_go_on_during_a_flood_of_details_and_events_wait_for_theirs(job, monkeypatch):
    monkeypatch.setattr(collector, "SLICE_SECONDS", -1)
    seen, caught_up = [], []
    job.capture.on(Detail.REFUSAL, seen.append)
    monkeypatch.setattr(job.collector.sources[0], "settle", lambda batch: caught_up.append(batch.is_caught_up))
    job.feed(ring_bytes([allocate(job, 20, 4096)]), ring_bytes(3 * [struct.pack("I", Detail.REFUSAL)]))
    job.collector.drain(job.chunks.append)
    assert (len(seen), len(job.chunks), job.rows("allocations", "address")) == (2, 2, [])
    job.collector.drain(job.chunks.append)
    assert (job.rows("allocations", "address", "alloc_ns"), caught_up) == ([(4096, 20)], [False, False, True])


@given(st.lists(st.tuples(st.booleans(), st.integers(1, 5)), max_size=700, min_size=1), st.sampled_from([None, 1]))
def test_lifetimes_do_not_depend_on_how_the_ring_is_cut_into_chunks(actions, max_size):
    with replaying(max_size=max_size) as job:
        records, expected, live = [], [], {}
        for time, (is_free, address) in enumerate(actions * 30, 20):
            if is_free and address in live:
                records.append(free(job, 2 * time, address))
                live.pop(address)[3:] = 2 * time, State.FREED
            elif address not in live:
                records.append(allocate(job, 2 * time, address, time))
                expected.append(live.setdefault(address, [address, time, 2 * time, OPEN, State.LIVE]))
        job.feed(ring_bytes(records))
        assert job.lifetimes() == list(map(tuple, expected))
        assert len(job.chunks) == (math.ceil(len(records) / 256) if max_size else 1)


@given(st.lists(st.binary(min_size=1, max_size=40)))
def test_a_ring_gives_back_the_records_that_were_saved(records):
    ring = DetailRing.of_bytes(ring_bytes(records))
    assert list(DetailRing.of_bytes(ring.save()).records()) == list(ring.records()) == records
    assert not ring.pending_bytes


@pytest.mark.parametrize(
    ("kinds", "fields"), [("A", "a:u8 b:u8 c:i8 d:u8"), ("A", "a:u4 b:f4"), (list("ABCDEFGHIJKLMNOP"), "")]
)
def test_a_type_of_event_that_does_not_fit_is_refused(kinds, fields):
    with pytest.raises(ValueError, match="wide events"):
        EventType("wide", enum.IntEnum("Kinds", kinds), fields)


def test_a_detail_that_cannot_be_decoded_costs_a_warning_and_no_event(job):
    job.feed(ring_bytes([allocate(job, 20, 4096)]), ring_bytes([struct.pack("Q", Detail.STACK)]))
    assert job.rows("allocations", "address") == [(4096,)]
    (warning,) = job.capture.definitions.recording.warnings
    assert "could not be decoded" in warning
