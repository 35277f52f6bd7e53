"""Holds what both estimators know of a process's stacks: one sees every block, and the other only windows."""

import abc
import dataclasses
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tracer.analysis.leaks.caches import Caches
from tracer.analysis.leaks.evidence import Evidence, with_arrays_apart
from tracer.analysis.leaks.judge import Judgement, Trend
from tracer.analysis.leaks.series import Floats, Series
from tracer.analysis.replay.nesting import is_kept
from tracer.model.codes import State
from tracer.model.schema import ALLOCATION, OPEN
from tracer.model.tables import Table, empty, join, where

# A block is overdue once it is this many times as old as any that its stack was seen to free.
OVERDUE = 1.25


class Growth(NamedTuple):
    """Describes what a group of stacks did."""

    judgement: Judgement
    by_row: Floats  # How the bytes are shared among the rows.
    blocks_per_byte: float  # It is 0 for a buffer that is replaced by a larger one.
    total: float  # The bytes gained by the end, with any warm-up.
    is_kept: bool = True  # Otherwise it was judged by its floors.


NO_GROWTH = Growth(Judgement(Trend.FLAT), np.zeros(0), 0.0, 0.0)


class Stacks(abc.ABC):
    """A row stands for one stack on one device, as in the history."""

    caches: Caches

    def __init__(self, evidence: Evidence, live: Table) -> None:
        self.evidence = evidence
        self.kept = join([where(live, is_kept(live)), evidence.kept], ALLOCATION)
        live = with_arrays_apart(where(live, (live["census"] == 0) & ~is_kept(live)))
        self.live = live = join([live, evidence.outlasting], ALLOCATION)
        live["end_ns"] = np.where(live["state"] == State.LIVE, OPEN, live["end_ns"])
        self.history = history = evidence.history.with_blocks(live)
        self.keys, self.clock, self.work = list(history.rows), history.clock(), history.work()
        self.levels, self.counts = history.levels(), history.counts()
        self.older_frees = evidence.older_frees()

    @abc.abstractmethod
    def candidates(self) -> list[int]:
        """Lists the rows that may have grown."""

    @abc.abstractmethod
    def growth(self, rows: list[int]) -> Growth:
        """Makes the series of some rows of one device, and has it judged."""

    @abc.abstractmethod
    def live_amounts(self, rows: Sequence[int]) -> tuple[int, int]:
        """Returns the bytes and the number of the rows' blocks that were live at the end of the work."""

    def by_row(self, blocks: Table) -> defaultdict[int, Table]:
        rows = self.history.rows_of(blocks)
        order = np.argsort(rows, kind="stable")
        distinct, firsts = np.unique(rows[order], return_index=True)
        parts = zip(distinct.tolist(), np.split(blocks.take(order), firsts[1:]), strict=False)
        return defaultdict(lambda: empty(ALLOCATION), parts)

    def made_in_time(self, blocks: Table) -> Table:
        times = blocks["alloc_ns"]
        return where(blocks, (times > self.history.start_ns) & (times <= self.history.end_ns))

    def older_bytes(self, device: int) -> Floats:
        """Returns the bytes from before the recording that had been freed at each moment."""
        frees = where(self.older_frees, self.older_frees["device"] == device)
        return self.history.cumulative(frees["time_ns"], frees["bytes"])

    def whole(self, device: int) -> Floats:
        """Returns the live bytes of a device at each moment, less those that were there before the recording."""
        return self.levels[[each == device for _, each in self.keys]].sum(axis=0) - self.older_bytes(device)

    def is_shared(self, row: int) -> bool:
        return row in self.history.shared_rows

    def kept_series(self, rows: list[int], blocks: Table) -> Series:
        weights, sizes = blocks["weight"].astype(float), blocks["bytes"].astype(float)
        kept = self.clock.of(self.history.cumulative(blocks["alloc_ns"], weights * sizes))
        # A stack is not measured by its own pace, or it could never be seen to slow down.
        work = kept.work + ((self.work[rows] > 0) - self.work[rows]).sum(axis=0).cumsum()
        return dataclasses.replace(kept, work=work, is_kept=True, variance=float((weights * (weights - 1)) @ sizes**2))
