"""What is read from the allocator's own memory is exact. These tests need no BPF."""

import functools
import json
import struct

import pytest
from gpus import ASYNC, EXPANDABLE, JOBS
from harness import output_of
from hypothesis import given
from hypothesis import strategies as st

from tracer.target.process.live import LiveProcess
from tracer.target.process.live_memory import LiveMemory
from tracer.target.process.pages import Pages
from tracer.target.pytorch.cuda.caching import CachingAllocator
from tracer.target.pytorch.cuda.state import CudaState


@pytest.fixture(scope="module", params=["", EXPANDABLE, ASYNC], ids=["default", "expandable", "async"])
def job(unrecorded_gpu, request):
    started = unrecorded_gpu.start(JOBS / "allocator_job.py", allocator=request.param)
    started.ask("vary 90")
    started.ask("borrow")
    yield started
    started.kill()


def test_census_and_why_add_up_to_memory_allocated(job):
    oracle, census = job.ask("oracle"), json.loads(output_of("census", "-p", job.pid, "--json"))
    assert (census["devices"]["cuda:0"], census["warnings"]) == (oracle["allocated"], [])
    holders = json.loads(output_of("why", "-p", job.pid, "--json"))["holders"]
    assert sum(each["bytes"] for each in holders if each["devices"] == ["cuda:0"]) == oracle["allocated"]
    assert any("workspace" in each["path"] for each in holders)
    # Rounding a scalar up to 512 bytes makes it no view.
    assert all(each["viewed_bytes"] == each["bytes"] for each in holders)
    if oracle["segments"]:
        blocks = (block for each in oracle["segments"] for block in each["blocks"])
        found = {(each["address"], each["bytes"]) for each in census["storages"] if each["device"] == "cuda:0"}
        assert found == {(each["address"], each["size"]) for each in blocks if each["state"] == "active_allocated"}


def test_a_corrupted_allocator_gives_segments_that_add_up_or_none(unrecorded_gpu):
    job = unrecorded_gpu.start(JOBS / "allocator_job.py", allocator=EXPANDABLE)
    job.ask("vary 30")
    pages = Pages(LiveProcess(job.pid))
    true_read, words = functools.cache(LiveMemory(pages).read), {}

    def noting_read(address, size):
        found = true_read(address, size)
        words.update((address + 8 * at, word) for at, word in enumerate(struct.unpack_from(f"{size // 8}Q", found)))
        return found

    devices = CudaState(pages)._devices
    assert CachingAllocator(noting_read, devices).contents().segments
    places = st.sampled_from(sorted(address for address, word in words.items() if word))

    @given(st.dictionaries(places, places | st.integers(0, (1 << 64) - 1), min_size=1, max_size=60))
    def check(changes):
        def read(address, size):
            found = bytearray(true_read(address, size))
            for place, word in changes.items():
                if address <= place <= address + size - 8:
                    struct.pack_into("Q", found, place - address, word)
            return bytes(found)

        allocator = CachingAllocator(read, devices)
        if (contents := allocator.contents()) and contents.segments is not None:
            reserved = sum(each.reserved for each in allocator.totals().values())
            assert sum(each.bytes for each in contents.segments) == reserved

    check()
