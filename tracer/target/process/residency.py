"""Tells which of a process's memory is resident. Reading any other would make the kernel give it pages."""

import mmap
import os
import re
import time
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from symbolizer.memory import Unreadable
from tracer.failures import survived
from tracer.target.process.live import LiveProcess, MemoryMapping

PAGE = mmap.PAGESIZE
_PRESENT, _SWAPPED, _GUARD = 1 << 63, 1 << 62, 1 << 58
# The kernel moves a batch of pages in milliseconds, unless the task that moves them loses its core.
_MOVE_SECONDS, _POLL_SECONDS = 1.0, 0.001
_PAGEMAP_SPAN = 1 << 30
_ARENA_ALIGNMENT = 64 << 20
_RESIDENT_SIZE = re.compile(r"^([0-9a-f]+)-[0-9a-f]+ .*?^Rss: +(\d+) kB", re.MULTILINE | re.DOTALL)
OTHER_MALLOC = re.compile(r"lib(jemalloc|tcmalloc|mimalloc)")


def _is_away(entries: NDArray[np.uint64]) -> NDArray[np.bool_]:
    """Tells which pages have contents that are not mapped now. A guard page has the same mark, and no contents."""
    return entries & np.uint64(_SWAPPED | _GUARD) == _SWAPPED


class PageMap:
    """Knows of each page whether it is resident."""

    def __init__(self, process: LiveProcess) -> None:
        self.problem: str | None = None  # Why a scan may have missed something.
        self._process = process
        try:
            self._pagemap = os.open(process.path("pagemap"), os.O_RDONLY)
        except (FileNotFoundError, ProcessLookupError, PermissionError):
            raise Unreadable("the process has gone") from None

    def close(self) -> None:
        os.close(self._pagemap)

    def _entries(self, start: int, end: int) -> NDArray[np.uint64]:
        """Returns an entry for each page that the range touches, or zero where the kernel has none."""
        first, count = start // PAGE, (end + PAGE - 1) // PAGE - start // PAGE
        data = b""
        with survived("read the page map", OSError, OverflowError):
            data = os.pread(self._pagemap, 8 * count, 8 * first)
        return np.frombuffer(data.ljust(8 * count, b"\0"), np.uint64)

    def _once_moved(self, start: int, end: int, away: NDArray[np.bool_]) -> NDArray[np.bool_]:
        """Waits for pages that are away, and tells which of them came back.

        Compaction, NUMA balancing and the splitting of a huge page all mark a page as swapped while they move it.
        """
        back, deadline = np.zeros_like(away), time.monotonic() + _MOVE_SECONDS
        while self.problem is None:
            entries = self._entries(start, end)
            back |= away & (entries >= _PRESENT)
            if not (away := away & _is_away(entries)).any():
                break
            if self._process.status("VmSwap")[:1] not in ([], ["0"]):
                self.problem = "some of the process's memory is in swap, and was not read"
            elif time.monotonic() > deadline:
                self.problem = "some of the process's memory has been moved out of RAM, and was not read"
            time.sleep(_POLL_SECONDS)
        return back

    def spans(self, start: int, end: int) -> Iterator[tuple[int, int]]:
        for base in range(start // PAGE * PAGE, end, _PAGEMAP_SPAN):
            limit = min(end, base + _PAGEMAP_SPAN)
            entries = self._entries(base, limit)
            present = entries >= _PRESENT
            if present.all():
                yield max(start, base), limit
                continue
            if (away := _is_away(entries)).any():
                present |= self._once_moved(base, limit, away)
            padded = np.frombuffer(b"\0" + present.tobytes() + b"\0", bool)
            edges = ((padded[1:] != padded[:-1]).nonzero()[0] * PAGE).tolist()
            for low, high in zip(edges[::2], edges[1::2], strict=True):
                yield max(start, base + low), min(end, base + high)

    def spans_to_scan(self, mapping: MemoryMapping) -> Iterator[tuple[int, int]]:
        return self.spans(mapping.start, mapping.end)


class MappingSizes:
    """Stands in for the page map under gVisor, which tells only how much of each mapping is resident."""

    def __init__(self, process: LiveProcess, mappings: list[MemoryMapping]) -> None:
        self.problem: str | None = None
        sizes = _RESIDENT_SIZE.findall(process.text("smaps"))
        self._resident_bytes = {int(start, 16): 1024 * int(size) for start, size in sizes}
        self._spans = np.array([(each.start, each.end) for each in mappings], np.uint64).reshape(-1, 2)
        self._has_other_malloc = any(OTHER_MALLOC.match(each.name) for each in mappings)

    def close(self) -> None:
        pass

    def spans(self, start: int, end: int) -> Iterator[tuple[int, int]]:
        """Takes what a pointer leads to for resident, unless none of its mapping is."""
        if 0 <= start < end < 1 << 63:
            for low, high in self._spans[(self._spans[:, 0] < end) & (self._spans[:, 1] > start)].tolist():
                if self._resident_bytes.get(low, 1):
                    yield max(start, low), min(end, high)

    def spans_to_scan(self, mapping: MemoryMapping) -> Iterator[tuple[int, int]]:
        """Chooses glibc's heaps, which have all of PyTorch's objects, and other mappings only if they cost nothing."""
        resident = self._resident_bytes.get(mapping.start, 0)
        is_heap = mapping.path == "[heap]" or (
            mapping.start % _ARENA_ALIGNMENT == 0 and mapping.end - mapping.start <= _ARENA_ALIGNMENT
        )
        if is_heap or resident >= mapping.end - mapping.start:
            yield mapping.start, mapping.end
        elif resident and self._has_other_malloc:
            self.problem = "this sandbox has no page map, so only part of a heap that is not glibc's was read"


def residency_of(process: LiveProcess, mappings: list[MemoryMapping]) -> PageMap | MappingSizes:
    return PageMap(process) if os.path.exists("/proc/self/pagemap") else MappingSizes(process, mappings)
