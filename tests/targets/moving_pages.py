"""Has the kernel join and split huge pages without end. It marks their parts as swapped during each split."""

import contextlib
import ctypes
import mmap

HUGE, COUNT, MADV_COLD, MADV_COLLAPSE = 2 << 20, 8, 20, 25
area = mmap.mmap(-1, (COUNT + 1) * HUGE, flags=mmap.MAP_PRIVATE)
area.write(b"x" * len(area))
start = ctypes.addressof(ctypes.c_char.from_buffer(area))
print("ANSWER", [start, start + len(area)], flush=True)
while True:
    for offset in range(-start % HUGE, COUNT * HUGE, HUGE):
        # No huge page may be free at this moment.
        with contextlib.suppress(OSError):
            area.madvise(MADV_COLLAPSE, offset, HUGE)
        area.madvise(MADV_COLD, offset, mmap.PAGESIZE)
