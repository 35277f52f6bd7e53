"""Turns the evidence on one process into series, for any group of its stacks."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tracer.analysis.leaks.evidence import LONG_LIFE, Evidence
from tracer.analysis.leaks.judge import APART, LEAST_RISES, WARM_UP, Judgement, Trend, judge
from tracer.analysis.leaks.replacement import Claim, match
from tracer.analysis.leaks.series import Floats, Series
from tracer.analysis.replay.nesting import is_block
from tracer.model.codes import State
from tracer.model.schema import ALLOCATION, OPEN
from tracer.model.tables import Integers, Mask, Table, estimated_bytes, join, project, where

# A block is overdue once it is this many times as old as any that its stack was seen to free. The second figure is
# for a stack whose longest lives are far apart, as it may well have a longer one yet.
OVERDUE, _SURELY_OVERDUE = 1.25, 4.0
# Less of the work than this is too little to judge by.
_LEAST_STRETCH = 1 / 3
_QUIET = 1 / 8
_LEAST_CREDIT = 1 / 4
_CHANCE = 0.01
_MOST_EXAMPLES = 100_000


class Growth(NamedTuple):
    """Describes what a group of stacks did."""

    judgement: Judgement
    by_row: Floats  # How the bytes are shared among the rows.
    blocks_per_byte: float  # It is 0 for a buffer that is replaced by a larger one.
    total: float  # The bytes gained by the end, with any warm-up.
    is_kept: bool = True  # Otherwise it was judged by its floors.


NO_GROWTH = Growth(Judgement(Trend.FLAT), np.zeros(0), 0.0, 0.0)


class Stacks:
    """Serves a process whose allocations were all seen, or sampled by bytes. Rows are those of its history."""

    def __init__(self, evidence: Evidence, live: Table) -> None:
        self.evidence = evidence
        self.live = live = join([where(live, live["census"] == 0), evidence.outlasting], ALLOCATION)
        live["end_ns"] = np.where(live["state"] == State.LIVE, OPEN, live["end_ns"])
        self.history = history = evidence.history.with_blocks(live)
        self.keys, self.clock = list(history.rows), history.clock()
        self._work = history.work()
        self.levels, self.counts = history.levels(), history.counts()
        self.older_frees = evidence.older_frees()
        self.claims: dict[int, Claim] = {}
        self.credits: dict[int, Floats] = {}  # By row: the older bytes that it has replaced, at each moment.
        self.doubted: set[int] = set()
        self.unclaimed_rates: dict[int, float] = {}  # By device: the older bytes a second that go with no successor.
        self._long_lived = evidence.long_lived
        self._long_lived_rows = history.rows_of(self._long_lived)
        self._survivors = self._made_in_time(self._find_survivors())
        self._rows = history.rows_of(self._survivors)
        for device in sorted({device for _, device in self.keys}):
            self._find_replacements(device)

    def _find_survivors(self) -> Table:
        return self.live

    def _made_in_time(self, blocks: Table) -> Table:
        return where(blocks, (blocks["alloc_ns"] > self.history.start_ns) & (blocks["alloc_ns"] <= self.history.end_ns))

    @functools.cached_property
    def _by_row(self) -> dict[int, Table]:
        order = np.argsort(self._rows, kind="stable")
        rows, firsts = np.unique(self._rows[order], return_index=True)
        return dict(zip(rows.tolist(), np.split(self._survivors.take(order), firsts[1:]), strict=False))

    def survivors(self, row: int) -> Table:
        return self._by_row.get(row, self._survivors[:0])

    def _frees(self, device: int) -> Table:
        """A cache may also have been filled during the recording, by a stack that has made nothing for long."""
        history, old, layout = self.history, self._long_lived, self.older_frees.dtype
        last_births = np.where(self._work > 0, np.arange(history.moments), -history.moments).max(axis=1)
        quiet_for = history.columns(old["end_ns"]) - last_births[self._long_lived_rows]
        old = where(old, quiet_for > _QUIET * history.moments)
        frees = join([self.older_frees, project(old, layout, time_ns=old["end_ns"])], layout)
        frees = where(frees, frees["device"] == device)
        return where(frees, ~self._ends_a_round(frees))

    def _ends_a_round(self, frees: Table) -> Mask:
        """Marks the frees that went together with most of some stack's blocks, and had the same size as those."""
        old, rows, columns = self._long_lived, self._long_lived_rows, self.history.columns(self._long_lived["end_ns"])
        old = where(
            old, 2 * self.levels[rows, np.minimum(columns + 1, len(self.clock) - 1)] < self.levels[rows, columns - 1]
        )
        marks = np.zeros(len(frees), bool)
        for column in np.unique(own_columns := self.history.columns(old["end_ns"])).tolist():
            is_near = np.abs(self.history.columns(frees["time_ns"]) - column) <= 1
            marks[is_near] |= Claim(0, 0, old[own_columns == column]).fits(frees["bytes"][is_near])
        return marks

    def _claiming_rows(self) -> list[int]:
        return list(self._by_row)

    def _claim(self, row: int, late: int) -> Claim | None:
        blocks = self.survivors(row)
        blocks = where(blocks, is_block(blocks) & (blocks["alloc_ns"] > self.clock.times_ns[late]))
        gain = min(float(self.counts[row, -1] - self.counts[row, late]), float(blocks["weight"].sum()))
        return Claim(row, gain, blocks[-_MOST_EXAMPLES:]) if gain >= 1 / 2 else None

    def _late_moment(self) -> int:
        """In its first round, a loop frees what its last unseen round had made. That is no cache's doing."""
        return len(self.clock) - len(self.clock.after(WARM_UP))

    def _find_replacements(self, device: int) -> None:
        frees, late, history = self._frees(device), self._late_moment(), self.history
        if not len(frees):
            return
        rows = [row for row in self._claiming_rows() if self.keys[row][1] == device]
        claims = [claim for row in rows if (claim := self._claim(row, late))]
        is_late = frees["time_ns"] > self.clock.times_ns[late]
        early, frees = where(frees, ~is_late), where(frees, is_late)
        sizes, left = frees["bytes"], match(claims, frees, history.columns(frees["time_ns"]))
        for claim in claims:
            self.claims[claim.row] = claim
            if len(claim.shares) and np.ptp(history.columns(frees["time_ns"][claim.shares > 0])) <= 1:
                # One batch of frees may be a cache's eviction, or something else that was dropped.
                if claim.is_replaced and claim.shares.sum() < claim.gain * (1 - _LEAST_CREDIT / 2):
                    self.doubted.add(claim.row)
                    claim.is_replaced = False
                if not claim.is_replaced:
                    continue
            if claim.is_replaced or claim.shares.sum() >= _LEAST_CREDIT * claim.gain:
                guessed = np.where(sizes, sizes, claim.blocks["bytes"].mean())
                self.credits[claim.row] = history.cumulative(frees["time_ns"], guessed * claim.shares)
            elif len(claim.shares):
                left += claim.shares
        unclaimed = self.clock.of(history.cumulative(frees["time_ns"], sizes * left))[late:]
        # The median leaves out whatever was dropped once.
        self.unclaimed_rates[device] = 3e9 * float(np.median(unclaimed.rises_by_part(3))) / max(1, unclaimed.span_ns)
        self._doubt_refills(device, claims, early)

    def _doubt_refills(self, device: int, claims: Sequence[Claim], early: Table) -> None:
        """What is still below the level at which a round ended, just after the start, may be the next round."""
        whole = self.whole(device)
        if whole[len(whole) // 2 :].max() <= whole[0]:
            self.doubted |= {each.row for each in claims if each.fits(early["bytes"]).sum() >= each.gain}

    def older_bytes(self, device: int) -> Floats:
        frees = where(self.older_frees, self.older_frees["device"] == device)
        return self.history.cumulative(frees["time_ns"], frees["bytes"])

    def whole(self, device: int) -> Floats:
        """Returns the live bytes of a device at each moment, less those that were there before the start."""
        return self.levels[[each == device for _, each in self.keys]].sum(axis=0) - self.older_bytes(device)

    def is_replaced(self, row: int) -> bool:
        return row in self.claims and self.claims[row].is_replaced

    def caches(self) -> list[int]:
        """Lists the rows whose new blocks went on replacing older ones."""
        steady = (row for row in self.claims if self.is_replaced(row))
        return [row for row in steady if np.count_nonzero(np.diff(self.credits[row])) >= LEAST_RISES]

    def is_shared(self, row: int) -> bool:
        return row in self.history.shared_rows

    def shared_levels(self, device: int, without: Sequence[int]) -> Integers:
        rows = [row for row in self.history.shared_rows.difference(without) if self.keys[row][1] == device]
        return self.levels[rows].sum(axis=0)

    def candidates(self) -> list[int]:
        """Lists the rows that ended with more than they began with, and that are no full cache."""
        rows = np.flatnonzero(self.levels[:, -1] > self.levels[:, 0]).tolist()
        return [row for row in rows if not self.is_replaced(row)]

    def _settled(self, live: Series, device: int) -> int:
        """Counts the moments before the last round began, if that has not outgrown the rounds before it."""
        falls = live.falls
        if not (height := falls.max()):
            return len(live)
        peak = int(np.flatnonzero(2 * falls >= height)[-1])
        trough = peak + int((falls[peak:] == 0).argmax())
        if 2 * falls[peak] >= live.levels[peak]:
            # A round that began before the recording freed older blocks too.
            older = self.older_bytes(device)
            height += older[trough] - older[peak]
        return trough + 1 if live.levels[-1] - live.levels[trough] <= 2 * height else len(live)

    def _clock(self, rows: Sequence[int]) -> Series:
        """A stack is not measured by its own pace, or it could never be seen to slow down."""
        own = self._work[list(rows)]
        return dataclasses.replace(self.clock, work=self.clock.work + ((own > 0) - own).sum(axis=0).cumsum())

    def _kept(self, rows: Sequence[int], blocks: Table) -> Series:
        weights, sizes = blocks["weight"].astype(float), blocks["bytes"].astype(float)
        kept = self._clock(rows).of(self.history.cumulative(blocks["alloc_ns"], weights * sizes))
        return dataclasses.replace(kept, is_kept=True, variance=float((weights * (weights - 1)) @ sizes**2))

    def growth(self, rows: list[int]) -> Growth:
        """Judges the blocks that are overdue and, if those are no leak, the floor of all that was live."""
        credits = [self.credits[row] for row in rows if row in self.credits]
        blocks = join([self.survivors(row) for row in rows], ALLOCATION)
        kept, life_ns = self._kept(rows, blocks), int(self.history.longest_life_ns[rows].max())
        live = dataclasses.replace(kept, levels=self.levels[rows].sum(axis=0) - sum(credits, 0.0), is_kept=False)
        settled = self._settled(live, self.keys[rows[0]][1])
        if credits:
            return self._by_floors(rows, live[min(self._late_moment(), settled - 1) : settled])
        overdue = int(np.searchsorted(live.times_ns, self.history.end_ns - self._overdue_ns(rows, life_ns), "right"))
        found = self._by_overdue_blocks(rows, blocks, kept, min(settled, overdue))
        if not life_ns:
            return found
        # A cache's most used entries outlive the others too, but its level stays where it is.
        late = live.after(WARM_UP)
        is_a_cache = 2 * late.falls.max() < late.levels.max()
        if is_a_cache and 2 * late.slope_range(_CHANCE)[1] < found.judgement.bytes_per_second:
            found = NO_GROWTH
        if found.judgement.trend is Trend.GROWING:
            return found
        floors = self._by_floors(rows, live[:settled])
        if life_ns < _QUIET * live.span_ns and not self._mean_rises(rows, floors.judgement):
            return found
        return floors if floors.judgement.trend is Trend.GROWING or found.judgement.trend is Trend.FLAT else found

    def _overdue_ns(self, rows: list[int], longest_ns: int) -> float:
        old = where(self._long_lived, np.isin(self._long_lived_rows, rows))
        lives_ns = np.sort(old["end_ns"] - old["alloc_ns"])[-4:]
        shorter_ns = lives_ns[0] if len(lives_ns) > 1 else min(longest_ns / 2, LONG_LIFE * self.clock.span_ns)
        return longest_ns * float(np.clip((longest_ns / max(1, shorter_ns)) ** 2, OVERDUE, _SURELY_OVERDUE))

    def _mean_rises(self, rows: list[int], judgement: Judgement) -> bool:
        """Moments that come almost a whole number of steps apart can climb one step's slope, however flat the job."""
        first, last = np.searchsorted(self.clock.times_ns, [judgement.start_ns, judgement.end_ns])
        if last - first < LEAST_RISES:
            return False
        early, _, late = np.array_split(self.history.mean_levels(rows)[first + 1 : last + 1], 3)
        return bool(late.mean() - early.mean() >= judgement.bytes / 4)

    def _by_overdue_blocks(self, rows: list[int], blocks: Table, kept: Series, moments: int) -> Growth:
        """Only the blocks that were made in the first so many moments are old enough to count."""
        if not moments or kept.progress[moments - 1] < _LEAST_STRETCH:
            return NO_GROWTH
        judged, judgement = kept[:moments], judge(kept[:moments])
        if judgement.bytes <= 0:
            return NO_GROWTH
        if judgement.trend is Trend.GROWING and self.doubted.issuperset(rows):
            judgement = dataclasses.replace(judgement, trend=Trend.TOO_FEW)
        has_stopped = judgement.trend in (Trend.LEVELLED_OFF, Trend.PAUSED)
        if has_stopped and judgement.end_ns <= kept.times_ns[len(kept) // 2]:
            judgement = dataclasses.replace(judgement, trend=Trend.WARM_UP)
        if judgement.trend is Trend.WARM_UP and not self._may_be_warming_up(kept):
            judgement = dataclasses.replace(judgement, trend=Trend.TOO_FEW)
        blocks, total = where(blocks, blocks["alloc_ns"] <= judged.times_ns[-1]), judged.rise
        if judgement.trend is Trend.GROWING and judgement.end_ns == judged.times_ns[-1]:
            # Of the younger blocks, as many count as the rate would give.
            total += judgement.bytes_per_second * (self.history.end_ns - judgement.end_ns) / 1e9
        by_row = np.bincount(self.history.rows_of(blocks), estimated_bytes(blocks), len(self.keys))[rows]
        blocks_per_byte = float(blocks["weight"] @ is_block(blocks)) / judged.rise
        return Growth(judgement, by_row.astype(float), blocks_per_byte, min(total, kept.rise))

    def _may_be_warming_up(self, kept: Series) -> bool:
        """For a job that was already running, our start is no special time. A few rises near it may be a rare leak."""
        rises = np.flatnonzero(np.diff(kept.levels) > 0)
        return self.evidence.saw_start or kept.progress[rises[0]] < APART / 2 or len(rises) > len(kept) * APART

    def _by_floors(self, rows: list[int], live: Series) -> Growth:
        if (judgement := judge(live)).bytes <= 0:
            return NO_GROWTH
        first, last = np.searchsorted(self.clock.times_ns, [judgement.start_ns, judgement.end_ns])
        levels, counts = self.levels[rows], self.counts[rows].sum(axis=0)
        fewest = self.clock.of(counts)[first : last + 1].floors(3).levels
        piles_up = len(fewest) == 3 and fewest[0] < fewest[1] < fewest[2]
        blocks_per_byte = max(1.0, counts[last]) / max(1.0, levels[:, last].sum()) if piles_up else 0.0
        # A floor lies somewhere within its stretch, and a warm-up may hide growth that was there from the start.
        since_ns = self.history.start_ns if self.clock.progress[first] <= _LEAST_STRETCH else judgement.start_ns
        total = min(judgement.bytes_per_second * (self.history.end_ns - since_ns) / 1e9, float(levels[:, -1].sum()))
        by_row = np.maximum(levels[:, last] - levels[:, first], 1).astype(float)
        return Growth(judgement, by_row, blocks_per_byte, total, is_kept=False)

    def live_amounts(self, rows: Sequence[int]) -> tuple[int, int]:
        """Returns the bytes and the number of the rows' blocks that were live at the end of the work."""
        later = where(self.live, (self.live["alloc_ns"] > self.history.end_ns) & np.isin(self._live_rows, rows))
        later = where(later, later["end_ns"] > later["alloc_ns"].max(initial=0))
        size, count = self.levels[list(rows), -1].sum(), self.counts[list(rows), -1].sum()
        return int(size + estimated_bytes(later).sum()), round(float(count + later["weight"] @ is_block(later)))

    @functools.cached_property
    def _live_rows(self) -> Integers:
        return self.history.rows_of(self.live)
