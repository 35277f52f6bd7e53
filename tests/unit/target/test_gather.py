"""Reading words from many addresses of a process at once."""

import contextlib
import ctypes
import mmap
import os

import numpy as np

from tracer.target.process.gather import gather
from tracer.target.process.live import LiveProcess
from tracer.target.process.residency import PAGE, PageMap

MAP_FIXED = 0x10


def test_gathering_reads_past_a_hole_and_touches_no_page_that_is_not_resident():
    libc, area = ctypes.CDLL(None), mmap.mmap(-1, 8 * PAGE, flags=mmap.MAP_PRIVATE)
    start, words = ctypes.addressof(ctypes.c_char.from_buffer(area)), np.frombuffer(area, np.uint64).reshape(8, -1)
    for page in (0, 1, 2, 3, 6):
        words[page] = page + 1
    # A file that is mapped beyond its end cannot be read, and nothing else can be mapped there meanwhile.
    empty = os.memfd_create("empty")
    flags = mmap.MAP_SHARED | MAP_FIXED
    libc.mmap(ctypes.c_void_p(start + 2 * PAGE), ctypes.c_size_t(PAGE), mmap.PROT_READ, flags, empty, ctypes.c_long(0))
    os.close(empty)
    with contextlib.closing(LiveProcess(os.getpid())) as process, contextlib.closing(PageMap(process)) as pages:
        addresses = np.array([start + 3 * PAGE, start + PAGE - 8, start + 2 * PAGE, start + 2 * PAGE - 8], np.uint64)
        assert gather(process, addresses, 2).tolist() == [[4, 4], [1, 2], [0, 0], [2, 0]]
        addresses = start + PAGE * np.arange(3, 8, dtype=np.uint64)
        assert gather(process, addresses, 1, pages.spans).ravel().tolist() == [4, 0, 0, 7, 0]
        assert sum(end - first for first, end in pages.spans(start + 3 * PAGE, start + 8 * PAGE)) == 2 * PAGE
