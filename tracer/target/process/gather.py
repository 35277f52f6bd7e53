"""Reads the starts of many objects, with one system call for each run of neighbouring pages."""

import itertools
from collections.abc import Callable, Iterable, Iterator

import numpy as np

from tracer.target.process.live import LiveProcess
from tracer.target.process.pages import Words
from tracer.target.process.residency import PAGE

_RUN_BYTES = 1 << 18
_BATCH = 1 << 15

# Gives the resident parts of a range of addresses.
Spans = Callable[[int, int], Iterable[tuple[int, int]]]


def batches(count: int) -> Iterator[slice]:
    """Divides objects into as many at a time as keeps their words small. There is always one batch."""
    return (slice(start, start + _BATCH) for start in range(0, max(1, count), _BATCH))


def gather(process: LiveProcess, addresses: Words, count: int, spans: Spans | None = None) -> Words:
    """Returns a row of words for each aligned address, which are zero where there is no memory.

    Without `spans`, the addresses must be known to be resident.
    """
    order = np.argsort(addresses, kind="stable")
    ordered, rows = addresses[order].astype(np.int64), np.empty((len(addresses), count), np.uint64)
    is_sorted = bool((addresses[1:] >= addresses[:-1]).all())
    is_first = (np.diff(ordered // PAGE, prepend=-2) > 1) | (np.diff(ordered // _RUN_BYTES, prepend=-1) != 0)
    buffer = np.empty(_RUN_BYTES // 8 + count, np.uint64)
    windows, raw = np.lib.stride_tricks.sliding_window_view(buffer, count), buffer.view(np.uint8)
    for first, last in itertools.pairwise([*np.flatnonzero(is_first).tolist(), len(ordered)]):
        start, end = ordered.item(first), ordered.item(last - 1) + 8 * count
        raw[: end - start] = 0
        for low, high in spans(start, end) if spans else [(start, end)]:
            # A read ends at a page that has been unmapped, and the next may still be there.
            while low < high:
                low += process.read_into(raw[low - start : high - start].data, low)
                low = (low // PAGE + 1) * PAGE
        rows[slice(first, last) if is_sorted else order[first:last]] = windows[ordered[first:last] - start >> 3]
    return rows
