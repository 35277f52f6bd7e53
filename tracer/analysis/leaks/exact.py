"""Judges the sites of a process whose allocations were all seen, or sampled by bytes."""

from collections import Counter, defaultdict
from collections.abc import Hashable

import numpy as np

from tracer.analysis.leaks.bursts import Burst, find_bursts
from tracer.analysis.leaks.floors import Floors, Series
from tracer.analysis.leaks.leak import Leak, LeakKind, merged, worst_first
from tracer.analysis.leaks.trend import BINS, Trend, find_trend
from tracer.analysis.leaks.working import has_ended, working_times
from tracer.analysis.replay.batch import Batch
from tracer.analysis.replay.grouping import Key, Tally
from tracer.analysis.replay.scan import Analysis
from tracer.analysis.replay.view import View
from tracer.model.census import Hold
from tracer.model.codes import State
from tracer.model.schema import ALLOCATION
from tracer.model.tables import Table, empty, estimated_bytes, where

_LEAST_SAMPLES = 4
_TEARDOWN_BINS = BINS // 24


def _last_working_bin(series: Series, may_tear_down: bool) -> int:
    """A program may drop its data when its work is done, and then allocate a little on its way out."""
    before = BINS - 1 - _TEARDOWN_BINS
    collapsed = np.flatnonzero(series.floors[before:] < series.floors[before] // 2)
    return before + int(collapsed[0]) - 1 if may_tear_down and len(collapsed) else BINS - 1


def _kind(series: Series, growth: Trend, last: int) -> LeakKind:
    if growth.levelled_off:
        return LeakKind.LEVELLED_OFF
    thirds = np.array_split(series.counts[min(growth.first_bin, last - 2) : last + 1], 3)
    return LeakKind.NEVER_FREED if thirds[2].min() > thirds[1].min() else LeakKind.GROWING_BUFFER


class SiteHistories(Analysis):
    """Gathers what each site did. Keys are a process, a site and a device."""

    def __init__(self, view: View) -> None:
        super().__init__(view)
        self.working = working_times(view)
        self.stacks: dict[Key, Counter[int]] = defaultdict(Counter)
        self.bursts: dict[Key, list[Burst]] = defaultdict(list)
        self.series: dict[Key, Series] = {}
        self._weights, self._older = Tally("weight"), Tally("count")
        self._floors, self._live = Floors(self.working, view.sites.of_stack), empty(ALLOCATION)

    def add(self, batch: Batch) -> None:
        self._floors.add(batch.changes)
        self._weigh(batch.unended if batch.is_last else batch.ended)
        older = where(batch.ended, (batch.ended["census"] != 0) & (batch.ended["state"] == State.FREED))
        self._older.add([older["process"], older["device"], older["bytes"]], count=1)
        for burst in find_bursts(self.view, where(batch.ended, batch.ended["census"] == 0)):
            if burst.end_ns < self._end_of_work(burst.process):
                self.bursts[self._key(burst.process, burst.stack, burst.device)].append(burst)
        if batch.is_last:
            self._live = batch.unended
            for (number, stack, device), sums in self._weights.items():
                self.stacks[self._key(number, stack, device)][stack] = sums["weight"]
            self.series = {key: series for key, series in self._floors.series().items() if key in self.stacks}

    def _end_of_work(self, number: int) -> int:
        """However long a program takes to exit, what it frees after its last allocation is its teardown."""
        process, end_ns = self.view.processes[number], self.working[number].end_ns if number in self.working else 0
        return min(end_ns, process.last_allocation_ns or 0) if has_ended(self.view, process) else end_ns

    def _key(self, process: int, stack: int, device: int) -> Key:
        return process, int(self.view.sites.of_stack[stack]), device

    def _weigh(self, rows: Table) -> None:
        """Among a site's stacks, the one to show is the one whose bytes stayed longest."""
        view = self.view
        stayed = np.minimum(rows["end_ns"], view.end_ns) - np.maximum(rows["alloc_ns"], view.start_ns) + 1
        weight = estimated_bytes(rows) * (stayed / (view.end_ns - view.start_ns + 1)) * (rows["census"] == 0)
        rows, weight = where(rows, weight >= 1), weight[weight >= 1]
        self._weights.add([rows["process"], rows["stack"], rows["device"]], weight=weight)

    def _live_at(self, key: Key) -> Table:
        (process, site, device), live = key, self._live
        own = (live["process"] == process) & (live["device"] == device)
        return where(live, own & (self.view.sites.of_stack[live["stack"]] == site))

    def estimated_blocks(self, key: Key, sampled: int) -> int:
        weights = self._live_at(key)["weight"]
        return round(sampled * float(weights.mean())) if len(weights) else sampled

    def only_replaces_older_blocks(self, key: Key) -> bool:
        """A full queue frees a block from before the recording for each block of that size that it gains."""
        (process, _, device), live, older = key, self._live_at(key), self._older.items()
        sizes = Counter(live["bytes"].tolist())
        gone = Counter({size: sums["count"] for (*owner, size), sums in older if owner == [process, device]})
        replaced = sum(size * count for size, count in (sizes & gone).items())
        return replaced > 0.8 * int(live["bytes"].sum())


def _judge(view: View, evidence: SiteHistories, key: Key) -> tuple[Leak, int] | None:
    """Tells what one site of one process does, and by how many bytes."""
    (number, site, device), series = key, evidence.series[key]
    process = view.processes[number]
    last = _last_working_bin(series, has_ended(view, process) or view.definitions.recording.launched)
    growth, bursts = find_trend(series.floors[: last + 1]), evidence.bursts[key]
    leak = Leak(LeakKind.FREED_LATE, device, int(series.levels[last]), int(series.counts[last]))
    leak.pids, leak.bytes_by_stack = [process.pid], evidence.stacks[key]
    own = (each for each in view.definitions.holdings if each.process == number)
    leak.holdings = [each for each in own if view.sites.of_stack[each.stack] == site]
    leak.burst_bytes = max((burst.bytes for burst in bursts), default=0)
    # After an early burst, the next pile looks like any other growth.
    if bursts and not (growth and series.floors[last] > 4 * leak.burst_bytes and growth.first_bin < BINS // 3):
        leak.bytes_per_second = 1e9 * sum(each.bytes for each in bursts) / sum(each.piling_ns for each in bursts)
        return leak, leak.burst_bytes
    if growth is None or evidence.only_replaces_older_blocks(key):
        return None
    if sample_bytes := view.definitions.recording.sample_bytes:
        # Under sampling, a site that only churns has a few blocks live now and then, by chance.
        if leak.live_blocks < _LEAST_SAMPLES and leak.live_bytes < _LEAST_SAMPLES * sample_bytes:
            return None
        leak.margin = 2 * min(1.0, sample_bytes / max(1, leak.live_bytes)) ** 0.5
    held: Counter[str] = Counter()
    for each in leak.holdings:
        held[each.kind] += each.bytes
    if held[Hold.CYCLE] <= held[Hold.PATH] + held[Hold.NATIVE]:
        leak.kind = _kind(series, growth, last)
    leak.live_blocks = evidence.estimated_blocks(key, leak.live_blocks)
    leak.bytes_per_second = growth.bytes_per_bin / evidence.working[number].bin_ns * 1e9
    return leak, int(min(growth.bytes, leak.live_bytes))


def judge_exact(evidence: SiteHistories, min_growth: int) -> list[Leak]:
    """Judges the processes that were seen without gaps. A site that does the same in several is one leak."""
    view, found, grown = evidence.view, [], Counter[Hashable]()
    for key in evidence.series:
        if not view.has_gaps_in(key[0]) and (judged := _judge(view, evidence, key)):
            leak, size = judged
            found.append(((key[1], leak.device, leak.kind), leak))
            grown[found[-1][0]] += size
    return worst_first(leak for same, leak in merged(found).items() if grown[same] >= min_growth)
