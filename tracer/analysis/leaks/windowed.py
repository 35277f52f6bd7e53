"""Makes the series of a process that was seen only in windows, from the blocks that outlived them."""

import dataclasses
import math
from collections.abc import Sequence

import numpy as np

from tracer.analysis.leaks.evidence import Evidence
from tracer.analysis.leaks.judge import Judgement, Trend, judge
from tracer.analysis.leaks.replacement import Claim
from tracer.analysis.leaks.stacks import OVERDUE, Growth, Stacks
from tracer.analysis.replay.nesting import is_block
from tracer.model.schema import ALLOCATION
from tracer.model.tables import Table, estimated_bytes, join, where

# The chance that a stack's blocks were freed between windows although none was seen to be used again.
_UNSEEN_REUSE = 1e-3
_RARE_REUSE = 0.02
_CHANCE = 0.01


class WindowedStacks(Stacks):
    """An outliver may have been freed unseen. It counts if its like were not, or if the process's own growth agrees."""

    def __init__(self, evidence: Evidence, live: Table) -> None:
        self._ledger = evidence.ledger
        super().__init__(evidence, live)

    def _find_survivors(self) -> Table:
        live = where(self.live, is_block(self.live)).copy()
        live["end_ns"] = self.history.end_ns
        self._reused = self._made_in_time(self._ledger.reused)
        self._reused_rows = self.history.rows_of(self._reused)
        return join([self._ledger.outlivers(), live], ALLOCATION)

    def _reused_of(self, row: int) -> Table:
        return where(self._reused, self._reused_rows == row)

    def _claiming_rows(self) -> list[int]:
        return sorted({*self._by_row, *self._reused_rows.tolist()})

    def _claim(self, row: int, late: int) -> Claim | None:
        """A window opens on frees of the same kinds of block that it closes on, so those have the first claim."""
        blocks = join([self.survivors(row), self._reused_of(row)], ALLOCATION)
        blocks = where(blocks, blocks["alloc_ns"] > self.clock.times_ns[late])
        return Claim(row, float(blocks["weight"].sum()), blocks, self._churns(row)) if len(blocks) else None

    def _doubt_refills(self, device: int, claims: Sequence[Claim], early: Table) -> None:
        """Windows do not show a level, so the process's own growth is the check on these."""
        self.unclaimed_rates[device] = 0.0

    def _overdue(self, blocks: Table, row: int) -> Table:
        return where(blocks, blocks["end_ns"] - blocks["alloc_ns"] >= OVERDUE * self.history.longest_life_ns[row])

    def _churns(self, row: int) -> bool:
        reused, kept = (len(self._overdue(each, row)) for each in (self._reused_of(row), self.survivors(row)))
        return not kept or reused > _RARE_REUSE * kept

    def candidates(self) -> list[int]:
        rows = {*self._by_row, *(self.history.rows[key] for key in self._ledger.closing_levels)}
        return [row for row in sorted(rows) if self._is_buffer(row) or not (self.is_replaced(row) or self._churns(row))]

    def _buffer(self, row: int) -> Judgement:
        """Each block is freed, and at the end of each window the stack has more than at the one before."""
        times, levels = np.array(self._ledger.closing_levels.get(self.keys[row], []), np.int64).reshape(-1, 2).T
        recent = times > self.history.start_ns
        return judge(self.clock.at(times[recent], levels[recent]))

    def _is_buffer(self, row: int) -> bool:
        return self._churns(row) and self._buffer(row).trend is Trend.GROWING

    def kept_blocks(self, row: int, blocks: Table | None = None) -> Table:
        """Returns a row's overdue outlivers, weighted to stand for those that no window saw."""
        blocks = self._overdue(self.survivors(row) if blocks is None else blocks, row).copy()
        # Near a window's end, a block that is kept cannot be told from one that is about to be freed.
        window_ns = self._ledger.attached_ns / self._ledger.closed + 1
        clear = max(0.1, 1 - OVERDUE * self.history.longest_life_ns[row] / window_ns)
        replaced = self.claims[row].shares.sum() / self.claims[row].gain if row in self.credits else 0.0
        blocks["weight"] *= self._ledger.scale * (1 - replaced) / clear
        return blocks

    def all_kept(self, rows: Sequence[int]) -> Table:
        """Returns the same for several rows, with the blocks from before a live history's start."""
        blocks = self._find_survivors()
        own = self.history.rows_of(blocks)
        return join([self.kept_blocks(row, where(blocks, own == row)) for row in rows], ALLOCATION)

    def caches(self) -> list[int]:
        return []

    def growth(self, rows: Sequence[int]) -> Growth:
        if buffers := [row for row in rows if self._is_buffer(row)]:
            judgement = self._buffer(buffers[0])
            return Growth(judgement, np.equal(rows, buffers[0]).astype(float), 0, judgement.bytes)
        parts = [self.kept_blocks(row) for row in rows]
        blocks = join(parts, ALLOCATION)
        kept = self._kept(blocks)
        judgement = judge(kept)
        if judgement.trend is Trend.GROWING:
            judgement = self._checked(judgement, self.keys[rows[0]][1], len(blocks))
        by_row = np.array([estimated_bytes(each).sum() for each in parts], float)
        return Growth(judgement, by_row, float(blocks["weight"].sum()) / max(1.0, kept.rise), kept.rise)

    def _checked(self, judgement: Judgement, device: int, count: int) -> Judgement:
        (least, most), mapped = (
            each.slope_range(_CHANCE) for each in self.evidence.footprint.series(device, self.clock)
        )
        if 3 * max(most, mapped[1]) < judgement.bytes_per_second:
            return Judgement(Trend.FLAT)
        unseen = count * math.log1p(-min(0.999, 1 / self._ledger.scale))
        is_sure = unseen < math.log(_UNSEEN_REUSE) or least > 0
        return judgement if is_sure else dataclasses.replace(judgement, trend=Trend.TOO_FEW)

    def live_amounts(self, rows: Sequence[int]) -> tuple[int, int]:
        buffers = [self._ledger.closing_levels[self.keys[row]][-1][1] for row in rows if self._is_buffer(row)]
        blocks = join([self.kept_blocks(row) for row in rows if not self._is_buffer(row)], ALLOCATION)
        return sum(buffers) + int(estimated_bytes(blocks).sum()), len(buffers) + round(float(blocks["weight"].sum()))
