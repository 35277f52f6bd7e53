"""Live bytes over time."""

from collections import Counter
from dataclasses import dataclass

import numpy as np

from tracer.analysis.replay.view import Step
from tracer.model.schema import ALLOCATION
from tracer.model.tables import Integers, Mask, Table, estimated_bytes, join, where

_REMEMBERED_FILES = 1 << 20


@dataclass
class Changes:
    """A step's births and ends, in the order in which they happened."""

    _rows: Table
    _order: Integers
    time_ns: Integers
    sign: Integers  # 1 for a birth and -1 for an end.

    def __len__(self) -> int:
        return len(self._order)

    def __getitem__(self, column: str) -> Integers:
        return self._rows[column].astype(np.int64)[self._order]

    @property
    def deltas(self) -> Integers:
        """In live bytes."""
        return estimated_bytes(self._rows)[self._order] * self.sign

    @property
    def rows(self) -> Table:
        return self._rows.take(self._order)


def changes(step: Step) -> Changes:
    # Ends first: a block whose free was lost ends at the very moment when its address is used again.
    times = np.concatenate([step.ended["end_ns"], step.carried["alloc_ns"], step.born["alloc_ns"]])
    order = np.argsort(times, kind="stable")
    rows = join([step.ended, step.carried, step.born], ALLOCATION)
    return Changes(rows, order, times[order], np.where(order < len(step.ended), -1, 1))


class SharedOnce:
    """Counts shared memory once, however many processes map it."""

    def __init__(self) -> None:
        self._mappings: Counter[tuple[int, int]] = Counter()
        self._seen: dict[tuple[int, int], int] = {}

    def deltas(self, changed: Changes) -> Integers:
        """The change in live bytes: only the first mapping adds, and only the last one to end subtracts."""
        sizes, shares = changed["bytes"], changed["share"]
        deltas = changed.deltas
        for at in np.flatnonzero(shares).tolist():
            file, sign = (int(shares[at]), int(sizes[at])), int(changed.sign[at])
            self._mappings[file] += sign
            if self._mappings[file] != (sign > 0):
                deltas[at] = 0
            elif sign < 0:
                del self._mappings[file]
        return deltas

    def is_first(self, rows: Table) -> Mask:
        """False for a mapping of what another process mapped before."""
        first = np.ones(len(rows), bool)
        for at in np.flatnonzero(rows["share"]).tolist():
            file, process = (int(rows["share"][at]), int(rows["bytes"][at])), int(rows["process"][at])
            first[at] = self._seen.setdefault(file, process) == process
        if len(self._seen) > _REMEMBERED_FILES:
            self._seen = dict(list(self._seen.items())[_REMEMBERED_FILES // 2 :])
        return first


def distinct_blocks(live: Table) -> Table:
    """Of blocks that are live at one moment, one row for each shared file."""
    shared = np.flatnonzero(live["share"])
    files = np.stack([live["share"][shared].astype(np.int64), live["bytes"][shared]], axis=1)
    keep = live["share"] == 0
    keep[shared[np.unique(files, axis=0, return_index=True)[1]]] = True
    return where(live, keep)
