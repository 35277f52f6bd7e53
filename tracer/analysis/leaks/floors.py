"""Finds the fewest bytes that were live in each slice of time, for each site of each process."""

from dataclasses import dataclass

import numpy as np

from tracer.analysis.leaks.trend import BINS
from tracer.analysis.leaks.working import WorkingTime
from tracer.analysis.replay.batch import Changes
from tracer.analysis.replay.grouping import Key, group
from tracer.model.schema import OPEN
from tracer.model.tables import Integers


@dataclass
class Series:
    floors: Integers
    levels: Integers  # Live bytes at the end of each bin.
    counts: Integers  # Live blocks at the end of each bin.


class Floors:
    """Keys are a process, a site and a device. What happened before the working time is the starting level."""

    def __init__(self, working: dict[int, WorkingTime], site_of_stack: Integers) -> None:
        self._working = working
        self._site_of_stack = site_of_stack
        self._rows: dict[Key, int] = {}
        self._level = np.zeros(0, np.int64)
        # Column 0 is the time before the working time, and the last one the time after it.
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
        processes, bins = changed["process"], np.zeros(len(changed), np.int64)
        keys, codes = group([processes, self._site_of_stack[changed["stack"]], changed["device"]])
        for number in {key[0] for key in keys} & self._working.keys():
            time, own = self._working[number], processes == number
            edges = time.start_ns + np.ceil(np.arange(BINS + 1) * time.bin_ns).astype(np.int64)
            bins[own] = np.searchsorted(edges, changed.time_ns[own], "right")
        rows = np.array([self._rows.setdefault(key, len(self._rows)) for key in keys])
        self._make_room()
        order = np.argsort(codes.astype(np.min_scalar_type(len(keys))), kind="stable")
        codes, bins, deltas = codes[order], bins[order], changed.own_deltas[order]
        # One running sum serves every key: each is moved to begin at its own level.
        running, ends = np.cumsum(deltas), np.cumsum(np.bincount(codes)) - 1
        offsets = self._level[rows] - np.concatenate(([0], running[ends[:-1]]))
        self._level[rows] = running[ends] + offsets
        starts = np.flatnonzero(np.diff(codes * (BINS + 2) + bins, prepend=-1))
        cells, lowest = (rows[codes[starts]], bins[starts]), np.minimum.reduceat(running, starts)
        self._lowest[cells] = np.minimum(self._lowest[cells], lowest + offsets[codes[starts]])
        self._net_bytes[cells] += np.add.reduceat(deltas, starts)
        self._net_blocks[cells] += np.add.reduceat(changed.counts[order], starts)

    def series(self) -> dict[Key, Series]:
        levels, counts = self._net_bytes.cumsum(axis=1), self._net_blocks.cumsum(axis=1)
        floors = np.minimum(self._lowest[:, 1:-1], levels[:, :-2])
        rows = {key: row for key, row in self._rows.items() if key[0] in self._working}
        return {key: Series(floors[row], levels[row, 1:-1], counts[row, 1:-1]) for key, row in rows.items()}
