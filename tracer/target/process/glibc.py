"""Reads glibc's malloc: which addresses are its blocks, and how much freed memory it keeps resident."""

import struct
from collections.abc import Iterator

import numpy as np

from symbolizer.memory import Unreadable
from tracer.failures import log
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


def _free_chunks(pages: Pages, bins: int) -> Iterator[tuple[int, int]]:
    """Yields an arena's free chunks, largest first. A list that changes is followed only as far as its links agree."""
    top = _word(pages, bins + _TOP)
    yield top, _word(pages, top + 8) & ~7
    firsts = struct.unpack(f"{2 * _BINS}Q", pages.process.read(bins, 16 * _BINS))[::2]
    for index in (0, *range(_BINS - 1, 0, -1)):
        previous = head = bins + 16 * index - 16
        chunk = firsts[index]
        try:
            while chunk != head:
                size, following, back = struct.unpack("3Q", pages.process.read(chunk + 8, 24))
                if back != previous:
                    break
                yield chunk, size & ~7
                previous, chunk = chunk, following
        except Unreadable as error:
            log.debug("could not follow one of malloc's bins: %s", error)
            continue


def free_resident_bytes(pages: Pages) -> list[int]:
    """Returns a figure for each arena, the main one first, or none if the process does not use glibc's malloc."""
    totals, count = [], 0
    for bins in find_arenas(pages):
        total = 0
        for chunk, size in _free_chunks(pages, bins):
            if size < 2 * PAGE:
                total += size
            elif size < _LARGEST_CHUNK:
                total += sum(end - start for start, end in pages.residency.spans(chunk, chunk + size))
            if (count := count + 1) % _MAX_CHUNKS == 0:
                break
        totals.append(total)
    return totals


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
