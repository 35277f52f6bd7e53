"""Segments, the causes of refusals and the numbers of GPUs, on made-up figures."""

import jobs
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tracer.analysis.memory.refusals import Cause, Diagnosis
from tracer.analysis.memory.segments import lay_out
from tracer.model.codes import Domain, Gauge
from tracer.model.definitions import Gpu, Process
from tracer.model.devices import common_numbers, cuda
from tracer.model.schema import ALLOCATION

MIB, GIB = 1 << 20, 1 << 30


def rows(spans, domain):
    table = np.zeros(len(spans), ALLOCATION)
    table["address"], table["bytes"], table["domain"] = [each[0] for each in spans], [each[1] for each in spans], domain
    return table[::-1].copy()


@given(st.lists(st.tuples(st.booleans(), st.lists(st.tuples(st.integers(1, 9), st.booleans()), min_size=1))))
def test_blocks_and_gaps_fill_their_segments_and_other_blocks_are_set_apart(stretches):
    segments, blocks, outside, free, address = [], [], [], set(), 1 << 47
    for is_segment, pieces in stretches:
        if is_segment:
            segments.append((address, sum(size for size, _ in pieces)))
        for size, is_live in pieces:
            if is_live:
                (blocks if is_segment else outside).append((address, size))
            elif is_segment:
                free |= set(range(address, address + size))
            address += size
    laid, unplaced = lay_out(rows(segments, Domain.SEGMENT), rows(blocks + outside, Domain.TENSOR))
    assert [(each.address, each.bytes) for each in laid] == segments
    assert [block for each in laid for block in each.blocks[["address", "bytes"]].tolist()] == blocks
    assert {start + at for each in laid for start, size in each.gaps() for at in range(size)} == free
    assert unplaced[["address", "bytes"]].tolist() == outside


def on_80_gib(asked, live, cached=0, outside=0.5, others=0):
    """The sizes are in GiB. `others` is None where NVML gave nothing."""
    asked, live, cached, outside = (int(each * GIB) for each in (asked, live, cached, outside))
    others = others and others * GIB
    return Diagnosis(asked, live, live + cached, 80 * GIB - live - cached - outside - (others or 0), 80 * GIB, others)


@pytest.mark.parametrize(
    ("found", "cause"),
    [
        (on_80_gib(0.5, 76, cached=3.4), Cause.LIVE_TENSORS),
        (on_80_gib(40, 45), Cause.LIVE_TENSORS),
        (on_80_gib(100, 2), Cause.TOO_LARGE),
        (on_80_gib(4, 40, cached=38), Cause.FRAGMENTATION),
        (on_80_gib(4, 30, cached=2, outside=47), Cause.OUTSIDE_PYTORCH),
        (on_80_gib(4, 30, cached=2, others=47), Cause.ANOTHER_PROCESS),
        (on_80_gib(4, 30, cached=2, outside=47, others=None), Cause.OUTSIDE_OR_ANOTHER),
        (on_80_gib(4, 30), Cause.LIMIT),
        (Diagnosis(4 * GIB, 30 * GIB), None),
    ],
)
def test_a_refusal_has_its_cause(found, cause):
    assert found.cause is cause


@given(st.lists(st.integers(0, 1000), min_size=6, max_size=6).filter(lambda shares: sum(shares[1:])))
def test_a_waste_is_blamed_only_if_it_is_the_largest_and_the_request_would_fit_without_waste(shares):
    asked, live, cached, outside, others, free = (each * 64 * MIB for each in shares)
    total = live + cached + outside + others + free
    found = Diagnosis(asked, live, live + cached, free, total, others)
    wastes = {Cause.FRAGMENTATION: cached, Cause.OUTSIDE_PYTORCH: outside, Cause.ANOTHER_PROCESS: others}
    assert found.outside == outside
    assert (found.cause is Cause.LIMIT) == (free > asked)
    if found.cause in wastes:
        assert wastes[found.cause] == max(wastes.values())
        assert live + asked <= total


@given(st.lists(st.tuples(st.sampled_from("ab"), st.lists(st.integers(0, 3), unique=True)), max_size=5), st.booleans())
def test_two_devices_have_one_number_exactly_if_they_are_one_gpu(placements, has_uuids):
    processes, identities = {}, {}
    for key, (host, visible) in enumerate(placements):
        gpus = [Gpu(cuda(at), f"{host}{n}" if has_uuids else None, None, None, str(n)) for at, n in enumerate(visible)]
        processes[key] = Process(key, 1, "job", "3.11", 0, host=host, gpus=tuple(gpus))
        identities |= {(key, cuda(at)): (host, n) for at, n in enumerate(visible)}
    numbers = common_numbers(processes)
    pairs = {(identity, numbers[place]) for place, identity in identities.items()}
    assert len(pairs) == len(set(identities.values())) == len(set(numbers.values()))
    assert all(number == own for (key, own), number in numbers.items() if key == 0)


def test_a_gpu_that_ran_out_has_the_level_that_was_read_for_the_refusal(tmp_path):
    job = jobs.Job([jobs.Block(at, None, MIB, device=cuda(0)) for at in range(1, 80)])
    process = job.definitions.processes[1]
    process.last_allocation_ns, process.last_refusal_ns = job.at(79), job.at(80)
    process.ending, process.end_ns = "exit", job.at(100)
    # The last reading falls in the program's exit.
    times, levels = np.repeat([job.at(at) for at in (1, 50, 81, 95)], 2), np.repeat([MIB, 50 * MIB, 79 * MIB, 0], 2)
    kinds = {"gauge": [Gauge.ANONYMOUS, Gauge.ALLOCATED] * 4, "device": [0, cuda(0)] * 4}
    job.tables["gauges"] = jobs.rows("gauges", read_ns=times, value=levels, process=1, **kinds)
    (device,) = jobs.answer("leaks", [job.write(tmp_path / "trace")])["devices"]
    assert 0 < device["allocated_growth"] <= device["allocated_bytes"] == 79 * MIB
