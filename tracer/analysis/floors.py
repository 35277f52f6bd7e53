"""For each site of each process, the fewest bytes that were live in each slice of time."""

from dataclasses import dataclass

import numpy as np

from tracer.analysis.grouping import Key, group
from tracer.analysis.growth import BINS
from tracer.analysis.timeline import Changes
from tracer.model.tables import OPEN, Integers


@dataclass(frozen=True)
class Window:
    start_ns: int
    end_ns: int

    @property
    def bin_ns(self) -> float:
        return (self.end_ns - self.start_ns + 1) / BINS


@dataclass
class Series:
    floors: Integers
    levels: Integers  # Live bytes at the end of each bin.
    counts: Integers  # Live blocks at the end of each bin.


class Floors:
    """Keyed by process, site and device. What happened before a window is its starting level."""

    def __init__(self, windows: dict[int, Window], site_of_stack: Integers) -> None:
        self._windows = windows
        self._site_of_stack = site_of_stack
        self._rows: dict[Key, int] = {}
        self._level = np.zeros(0, np.int64)
        # Column 0 is the time before the window, and the last one the time after it.
        self._lowest, self._net_bytes, self._net_blocks = np.zeros((3, 0, BINS + 2), np.int64)

    def _make_room(self) -> None:
        if (missing := len(self._rows) - len(self._level)) > 0:
            more = ((0, missing + len(self._level)), (0, 0))
            self._level = np.pad(self._level, more[0])
            self._lowest = np.pad(self._lowest, more, constant_values=OPEN)
            self._net_bytes, self._net_blocks = np.pad(self._net_bytes, more), np.pad(self._net_blocks, more)

    def add(self, changed: Changes) -> None:
        if not len(changed):
            return
        keys, codes = group([changed["process"], self._site_of_stack[changed["stack"]], changed["device"]])
        order = np.argsort(codes.astype(np.min_scalar_type(len(keys))), kind="stable")
        times, signs = changed.time_ns[order], changed.sign[order]
        deltas = changed.deltas[order]
        ends = np.cumsum(np.bincount(codes)).tolist()
        for key, start, end in zip(keys, [0, *ends], ends, strict=False):
            if window := self._windows.get(key[0]):
                row = self._rows.setdefault(key, len(self._rows))
                self._make_room()
                self._add_series(row, window, times[start:end], deltas[start:end], signs[start:end])

    def _add_series(self, row: int, window: Window, times: Integers, deltas: Integers, signs: Integers) -> None:
        levels = self._level[row] + np.cumsum(deltas)
        self._level[row] = levels[-1]
        edges = window.start_ns + np.ceil(np.arange(BINS + 1) * window.bin_ns).astype(np.int64)
        starts = np.concatenate(([0], np.searchsorted(times, edges)))
        used = np.flatnonzero(np.diff(starts, append=len(times)))
        starts = starts[used]
        self._lowest[row, used] = np.minimum(self._lowest[row, used], np.minimum.reduceat(levels, starts))
        self._net_bytes[row, used] += np.add.reduceat(deltas, starts)
        self._net_blocks[row, used] += np.add.reduceat(signs, starts)

    def series(self) -> dict[Key, Series]:
        levels, counts = self._net_bytes.cumsum(axis=1), self._net_blocks.cumsum(axis=1)
        floors = np.minimum(self._lowest[:, 1:-1], levels[:, :-2])
        return {key: Series(floors[row], levels[row, 1:-1], counts[row, 1:-1]) for key, row in self._rows.items()}
