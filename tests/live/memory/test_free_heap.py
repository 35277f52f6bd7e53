"""The free part of glibc's heap, beside malloc's own count of it."""

import contextlib
import sys

import pytest
from harness import TESTS, Started

from tracer.target.process.glibc import free_resident_bytes
from tracer.target.process.live import LiveProcess
from tracer.target.process.pages import Pages

# It keeps every other block, and then goes on taking the free ones and giving them back.
FRAGMENTED = """if True:
    import ctypes, random, sys
    from corpus.sizes import free_bytes, libc
    sizes, blocks = [int(each) for each in sys.argv[1:]], []
    for _ in range(10_000):
        blocks.append(libc.malloc(size := random.choice(sizes)))
        ctypes.memset(blocks[-1], 1, size)
    for block in blocks[::2]:
        libc.free(block)
    print("FREE", free_bytes(), flush=True)
    while True:
        libc.free(libc.malloc(random.choice(sizes)))
        sum(range(500))"""


# Chunks of two sizes are sorted into their bins during the first readings. Those of one size go round the unsorted
# bin for ever, as malloc takes an exact fit from its back and free puts it at the front.
@pytest.mark.parametrize("sizes", [[3000, 9000], [9000]], ids=["sorting", "rotating"])
def test_the_free_heap_of_a_busy_process_is_what_malloc_counts(live, sizes):
    target = live.keep(Started([sys.executable, "-c", FRAGMENTED, *sizes], cwd=TESTS))
    expected = int(target.out.until("FREE").split()[-1])
    readings = []
    with contextlib.closing(LiveProcess.named_by_user(target.pid)) as process:
        for _ in range(30):
            with contextlib.closing(Pages(process)) as pages:
                readings.append(sum(free_resident_bytes(pages)))
    assert readings == [pytest.approx(expected, rel=0.05)] * 30
