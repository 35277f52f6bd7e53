"""Follows the anonymous mappings that a process makes, and writes how much of each is resident."""

import bisect
import heapq
import itertools
import mmap
from collections import deque
from collections.abc import Container
from dataclasses import dataclass

from tracer.capture.heap.kept import Kept, Level, Piece
from tracer.capture.heap.reading import Reading, domain_of
from tracer.model.codes import Domain
from tracer.target.heap.blocks import head_if_mapped
from tracer.target.objects.pools import is_arena
from tracer.target.process.residency import PAGE

_LEAST_AGE_NS = 300_000_000
_MOST_FOLLOWED, _CHECKS_AT_A_TIME = 100_000, 500
# A larger one is a reservation of addresses, whose page map would take long to read.
_LARGEST = 64 << 30
_NO_RESERVE, _STACK = 0x4000, 0x20000
_THREAD_HEAP_BYTES = 64 << 20
_MALLOC_HEADER_BYTES = 16
_ARENAS_REMEMBERED = 8


@dataclass(eq=False)
class _Mapping:
    piece: Piece
    flags: int
    born_ns: int
    level: Level
    spans: set[int]  # The starts of the parts that are left.
    older_bytes: int = 0  # What it had before the recording.
    is_known: bool = False


def _whole_pages(size: int) -> int:
    return size + -size % PAGE


class Mappings:
    def __init__(self, kept: Kept, claimed: Container[int]) -> None:
        """`claimed` has the addresses of the blocks that are counted as the items of a container."""
        self._kept, self._claimed = kept, claimed
        self._starts: list[int] = []
        self._spans: dict[int, tuple[int, _Mapping]] = {}  # By start: the end, and whose it is.
        self._due: list[tuple[int, int, _Mapping]] = []
        self._order = itertools.count()
        self.arenas = deque[Piece](maxlen=_ARENAS_REMEMBERED)  # The last that pymalloc took.

    def _add_span(self, start: int, end: int, mapping: _Mapping) -> None:
        if start < end:
            bisect.insort(self._starts, start)
            self._spans[start] = end, mapping
            mapping.spans.add(start)

    def _cut(self, low: int, high: int) -> list[_Mapping]:
        first, last = max(0, bisect.bisect_right(self._starts, low) - 1), bisect.bisect_left(self._starts, high)
        touched = []
        for start in [each for each in self._starts[first:last] if self._spans[each][0] > low]:
            del self._starts[bisect.bisect_left(self._starts, start)]
            end, mapping = self._spans.pop(start)
            mapping.spans.remove(start)
            self._add_span(start, low, mapping)
            self._add_span(high, end, mapping)
            touched.append(mapping)
        return touched

    def unmapped(self, address: int, size: int) -> None:
        for mapping in self._cut(address, address + _whole_pages(size)):
            mapping.level.lower(sum(self._spans[start][0] - start for start in mapping.spans))

    def mapped(self, address: int, size: int, flags: int, stack: int, tid: int, time_ns: int, older: int = 0) -> None:
        self.unmapped(address, size)
        # The blocks in a heap of glibc's are sampled one by one.
        is_heap = flags & (_NO_RESERVE | _STACK) == _NO_RESERVE and size in (_THREAD_HEAP_BYTES, 2 * _THREAD_HEAP_BYTES)
        if not is_heap and size <= _LARGEST and len(self._starts) < _MOST_FOLLOWED:
            mapping = _Mapping(Piece(Domain.MMAP, stack, tid, address), flags, time_ns, Level(self._kept), set(), older)
            self._add_span(address, address + _whole_pages(size), mapping)
            heapq.heappush(self._due, (time_ns + _LEAST_AGE_NS, next(self._order), mapping))

    def remapped(self, old: int, old_size: int, address: int, size: int, stack: int, tid: int, time_ns: int) -> None:
        """A buffer that grows keeps its pieces. One from before the recording counts with what it gains."""
        moved = self._cut(old, old + _whole_pages(old_size))
        if not moved:
            return self.mapped(address, size, mmap.MAP_PRIVATE, stack, tid, time_ns, older=old_size)
        self.unmapped(address, size)
        moved[0].piece.address = address
        self._add_span(address, address + _whole_pages(size), moved[0])

    def drop(self, block: int) -> None:
        """Stops counting the mapping that malloc made for a block, if there is one."""
        if (start := block - _MALLOC_HEADER_BYTES) in self._spans:
            self._spans[start][1].level.lower(0)

    def _identify(self, mapping: _Mapping, reading: Reading) -> bool:
        """Finds out what a mapping is for, and tells whether it is to be counted."""
        piece, start = mapping.piece, min(mapping.spans)
        size, domain = self._spans[start][0] - start, domain_of(reading.definitions, piece.stack)
        if domain is None:
            return False
        if mapping.flags & _STACK:
            piece.type = "thread stack"
        elif not mapping.flags & mmap.MAP_PRIVATE:
            piece.type = "shared mapping"
        elif (head := head_if_mapped(reading.pages, start, size)) is not None:
            piece.domain, piece.type = domain, reading.type_of(domain, head)
        elif domain is Domain.PYTHON and is_arena(reading.pages, start, size):
            self.arenas.append(piece)
            return False
        elif mapping.older_bytes:
            return False  # Nothing tells that it is anonymous.
        mapping.is_known = True
        return True

    def _own_bytes(self, mapping: _Mapping, reading: Reading) -> int:
        size = -mapping.older_bytes
        for start in mapping.spans:
            end = self._spans[start][0]
            if start + _MALLOC_HEADER_BYTES not in self._claimed:
                size += sum(high - low for low, high in reading.pages.residency.spans(start, end))
                size -= _whole_pages(reading.bytes_inside(start, end))
        return size

    def check(self, now_ns: int, reading: Reading) -> None:
        """A mapping that has not changed is read ever more seldom."""
        for _ in range(_CHECKS_AT_A_TIME):
            while self._due and not self._due[0][2].spans:
                heapq.heappop(self._due)
            if not self._due or self._due[0][0] > now_ns:
                return
            mapping = heapq.heappop(self._due)[2]
            if not mapping.is_known and not self._identify(mapping, reading):
                for start in list(mapping.spans):
                    self._cut(start, self._spans[start][0])
                continue
            before = mapping.level.bytes
            mapping.level.set(self._own_bytes(mapping, reading), mapping.piece)
            if mapping.level.bytes != before:
                mapping.born_ns = now_ns
            rest_ns = max(_LEAST_AGE_NS, (now_ns - mapping.born_ns) // 2)
            heapq.heappush(self._due, (now_ns + rest_ns, next(self._order), mapping))
