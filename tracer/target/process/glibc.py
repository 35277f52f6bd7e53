"""Reads glibc's malloc: which addresses are its blocks, and how much freed memory it keeps resident."""

import itertools
import struct
from collections.abc import Iterator

import numpy as np

from symbolizer.memory import Unreadable
from tracer.failures import log, survived
from tracer.target.process.pages import Pages
from tracer.target.process.residency import PAGE

_BINS = 127
# From an arena's bins: back to its top chunk, and on to the next arena.
_TOP, _NEXT = -16, 16 * _BINS + 16
# Where the bins are in struct malloc_state, which has changed with the fast bins.
_BIN_OFFSETS = (112, 104, 24)
_PREVIOUS_IN_USE, _NEVER_IN_A_HEAP = 0b1, 0b1010
_CHECKED_NEIGHBOURS = 4
_MAX_ARENAS = 4096
_MAX_CHUNKS = 100_000
_MAX_SETBACKS = 64
_MAX_LAPS = 64
# A busy process frees about this many chunks during a lap of a short bin, so they are no sign that some were missed.
_USUAL_CHURN = 64
_NEAR = 1 << 20
_LARGEST_CHUNK = 1 << 44


def _word(pages: Pages, address: int) -> int:
    return int.from_bytes(pages.process.read(address, 8), "little")


def _ring(pages: Pages, bins: int, offset: int) -> list[int]:
    ring = [bins]
    while len(ring) < _MAX_ARENAS:
        following = int.from_bytes(pages.read(ring[-1] + _NEXT, 8), "little") + offset
        if following == bins:
            return ring
        if following in ring or not pages.mapping_at(following):
            break
        ring.append(following)
    return []


def find_arenas(pages: Pages) -> list[int]:
    """Finds each arena's bins. main_arena has no symbol, but its last bin is always empty, and arenas form a ring."""
    for mapping in pages.mappings:
        if mapping.name.startswith(("libc.so", "libc-2")) and mapping.permissions == "rw-p":
            words = np.frombuffer(pages.read(mapping.start, min(mapping.end - mapping.start, 1 << 20)), np.uint64)
            # An empty bin points both ways to itself, as if it were a chunk that began 16 bytes earlier.
            empty = mapping.start + 8 * np.arange(len(words) - 1, dtype=np.uint64) - 16
            for at in np.flatnonzero((words[:-1] == empty) & (words[1:] == empty))[::-1][:4].tolist():
                for offset in _BIN_OFFSETS:
                    if ring := _ring(pages, mapping.start + 8 * at - 16 * (_BINS - 1), offset):
                        return ring
    return []


def _leads_to(pages: Pages, previous: int, chunk: int) -> bool:
    """Tells whether one free chunk links to another. `previous` may be any data, so only resident memory is read."""
    return bool(pages.mapping_at(previous)) and int.from_bytes(pages.read(previous + 16, 8), "little") == chunk


def _bin_chunks(pages: Pages, bins: int, head: int, chunk: int) -> Iterator[tuple[int, int]]:
    """Follows one bin from its first chunk, and may yield a chunk twice.

    The process takes chunks out meanwhile, most often those at the front. Giving up there would lose the whole bin.
    """
    path, setbacks = [head], 0
    while chunk != head and setbacks < _MAX_SETBACKS:
        try:
            size, following, back = struct.unpack("3Q", pages.process.read(chunk + 8, 24))
        except Unreadable as error:
            log.debug("could not follow one of malloc's bins: %s", error)
            size = following = back = 0
        # Others may have been put in front of the first chunk since its address was read.
        is_linked = back == path[-1] or (len(path) == 1 and _leads_to(pages, back, chunk))
        is_another_head = bins - 16 <= chunk < bins + 16 * _BINS
        if is_linked and not is_another_head:
            yield chunk, size & ~7
            path.append(chunk)
            chunk = following
            continue
        setbacks += 1
        # A chunk that was moved while we stood on it leads into another bin.
        del path[1 if is_another_head else max(1, len(path) - 1) :]
        chunk = 0
        with survived("go back in one of malloc's bins", Unreadable):
            chunk = _word(pages, path[-1] + 16)


def _unsorted_chunks(pages: Pages, bins: int) -> Iterator[tuple[int, int]]:
    """Follows the unsorted bin until it holds still, or until a whole round of it has shown little that is new.

    malloc takes chunks from its back, and free puts them at its front, so one lap misses those that went round.
    """
    seen: set[int] = set()
    repeats, steps_left = 0, 2 * _MAX_CHUNKS
    for _ in range(_MAX_LAPS):
        ends = pages.process.read(bins, 16)
        first = int.from_bytes(ends[:8], "little")
        lap = dict(itertools.islice(_bin_chunks(pages, bins, bins - 16, first), min(_MAX_CHUNKS, steps_left)))
        new = lap.keys() - seen
        yield from ((chunk, lap[chunk]) for chunk in new)
        seen |= new
        repeats = 0 if len(new) > _USUAL_CHURN else repeats + len(lap) - len(new)
        steps_left -= len(lap)
        if repeats >= len(seen) or not steps_left or pages.process.read(bins, 16) == ends:
            return


def _free_chunks(pages: Pages, bins: int) -> Iterator[tuple[int, int]]:
    """Yields an arena's free chunks, the sorted ones from the largest down."""
    top = _word(pages, bins + _TOP)
    yield top, _word(pages, top + 8) & ~7
    # Chunks move from the unsorted bin to the others, so fewer are missed if that is read before they are.
    yield from _unsorted_chunks(pages, bins)
    firsts = struct.unpack(f"{2 * _BINS}Q", pages.process.read(bins, 16 * _BINS))[::2]
    for index in range(_BINS - 1, 0, -1):
        yield from _bin_chunks(pages, bins, bins + 16 * index - 16, firsts[index])


def _resident_bytes(pages: Pages, sizes: dict[int, int]) -> int:
    """Sums the resident parts of chunks. Neighbours share one reading of the page map."""
    small = sum(size for size in sizes.values() if size < 2 * PAGE)
    large = sorted((at, at + size) for at, size in sizes.items() if 2 * PAGE <= size < _LARGEST_CHUNK)
    if not large:
        return small
    chunks, resident = np.array(large, float), 0.0
    # A chunk that was split or merged during the walk is there in both shapes, and its bytes must count once.
    chunks[:, 1] = np.maximum.accumulate(chunks[:, 1])
    chunks[1:, 0] = np.maximum(chunks[1:, 0], chunks[:-1, 1])
    for run in np.split(chunks, np.flatnonzero(chunks[1:, 0] - chunks[:-1, 1] > _NEAR) + 1):
        if spans := list(pages.residency.spans(int(run[0, 0]), int(run[:, 1].max()))):
            edges = np.array(spans, float)
            through = np.diff(edges).cumsum()
            # This has the resident bytes below each edge, so those of a chunk are a difference.
            below = np.column_stack([np.append(0, through[:-1]), through])
            resident += np.diff(np.interp(run, edges.ravel(), below.ravel())).sum()
    return small + round(resident)


def free_resident_bytes(pages: Pages) -> list[int]:
    """Returns a figure for each arena, the main one first, or none if the process does not use glibc's malloc."""
    arenas = (itertools.islice(_free_chunks(pages, bins), _MAX_CHUNKS) for bins in find_arenas(pages))
    return [_resident_bytes(pages, dict(chunks)) for chunks in arenas]


def chunk_size(pages: Pages, address: int) -> int:
    """Returns the size of the chunk at an address, or 0 unless the headers from there on are of a chunk in use."""
    mapping = pages.mapping_at(address)
    sizes: list[int] = []
    while mapping and len(sizes) < _CHECKED_NEIGHBOURS and address + 16 < mapping.end:
        header = int.from_bytes(pages.read(address - 8, 8), "little")
        is_in_use = len(sizes) != 1 or header & _PREVIOUS_IN_USE
        if header < 32 or header & _NEVER_IN_A_HEAP or address + header > mapping.end + 32 or not is_in_use:
            return 0
        sizes.append(header & ~7)
        address += sizes[-1]
    return sizes[0] if sizes else 0
