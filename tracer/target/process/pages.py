"""Reads only memory that is resident, so that looking raises neither a process's RSS nor its private pages."""

import bisect
import mmap
import os
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from symbolizer.elf import BadElf
from symbolizer.memory import Unreadable
from tracer.failures import survived
from tracer.target.process.live import LiveProcess, MemoryMapping

Words = NDArray[np.uint64]

PAGE = mmap.PAGESIZE
_PRESENT, _SWAPPED = 1 << 63, 1 << 62
_PAGEMAP_SPAN = 1 << 30
_SCAN_BYTES = 1 << 20


class Pages:
    def __init__(self, process: LiveProcess) -> None:
        self.process = process
        self.mappings = process.mappings()
        self._starts = [mapping.start for mapping in self.mappings]
        self.swapped_bytes = 0
        self.scanned_bytes = 0
        try:
            self._pagemap = os.open(process.path("pagemap"), os.O_RDONLY)
        except OSError:
            raise Unreadable("the process has gone") from None

    def close(self) -> None:
        os.close(self._pagemap)

    def mapping_at(self, address: int) -> MemoryMapping | None:
        at = bisect.bisect_right(self._starts, address) - 1
        return self.mappings[at] if at >= 0 and address < self.mappings[at].end else None

    def is_code(self, addresses: Words) -> NDArray[np.bool_]:
        code = np.array([(each.start, each.end) for each in self.mappings if "x" in each.permissions], np.uint64)
        return np.searchsorted(code.ravel(), addresses, "right") % 2 == 1

    def _entries(self, start: int, end: int) -> Words:
        """Returns an entry for each page that the range touches, or zero where the kernel has none."""
        first, count = start // PAGE, (end + PAGE - 1) // PAGE - start // PAGE
        data = b""
        with survived("read the page map", OSError, OverflowError):
            data = os.pread(self._pagemap, 8 * count, 8 * first)
        return np.frombuffer(data.ljust(8 * count, b"\0"), np.uint64)

    def resident_spans(self, start: int, end: int) -> Iterator[tuple[int, int]]:
        for base in range(start // PAGE * PAGE, end, _PAGEMAP_SPAN):
            entries = self._entries(base, min(end, base + _PAGEMAP_SPAN))
            present = entries >= _PRESENT
            if present.all():
                yield max(start, base), min(end, base + _PAGEMAP_SPAN)
                continue
            self.swapped_bytes += PAGE * int(np.count_nonzero(entries & np.uint64(_SWAPPED)))
            edges = (np.flatnonzero(np.diff(present, prepend=False, append=False)) * PAGE).tolist()
            for low, high in zip(edges[::2], edges[1::2], strict=True):
                yield max(start, base + low), min(end, base + high)

    def read(self, address: int, size: int) -> bytes:
        """It never fails. What is not resident comes from the mapped file, or is zero."""
        data, at = bytearray(size), address
        for start, end in [*self.resident_spans(address, address + size), (address + size, address + size)]:
            data[at - address : start - address] = self._from_files(at, start)
            with survived("read resident memory", Unreadable):
                data[start - address : end - address] = self.process.read(start, end - start) if end > start else b""
            at = end
        return bytes(data)

    def _from_files(self, start: int, end: int) -> bytearray:
        data = bytearray(end - start)
        first = max(0, bisect.bisect_right(self._starts, start) - 1)
        for mapping in self.mappings[first : bisect.bisect_left(self._starts, end)]:
            low, high = max(start, mapping.start), min(end, mapping.end)
            if low < high and mapping.file[1] and mapping.permissions[::3] == "rp":
                with survived("read a mapped file", OSError, BadElf):
                    part = self.process.read_mapped_file(mapping, low - mapping.start, high - low)
                    data[low - start : low - start + len(part)] = part
        return data

    def heap(self) -> Iterator[tuple[int, Words]]:
        """Yields all resident private memory that no file backs, a piece at a time. Each piece replaces the last."""
        buffer = np.empty(_SCAN_BYTES // 8, np.uint64)
        for mapping in self.mappings:
            if mapping.permissions == "rw-p" and not mapping.file[1]:
                for start, end in self.resident_spans(mapping.start, mapping.end):
                    for address in range(start, end, _SCAN_BYTES):
                        size = self.process.read_into(buffer[: min(_SCAN_BYTES, end - address) // 8].data, address)
                        self.scanned_bytes += size
                        yield address, buffer[: size // 8]
