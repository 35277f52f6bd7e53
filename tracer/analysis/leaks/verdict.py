"""Measures how much the processes grew, between like moments of their loops, and what kind of memory that was."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from tracer.analysis.leaks.footprint import NOTABLE_SHARE, SERIOUS_SHARE
from tracer.analysis.leaks.judge import Answer, Trend, judge
from tracer.analysis.leaks.leak import Leak
from tracer.analysis.leaks.readings import HostParts
from tracer.analysis.leaks.series import Series
from tracer.analysis.leaks.sites import ProcessJudge
from tracer.model.codes import Gauge
from tracer.model.definitions import ENOUGH_SCANS
from tracer.model.devices import CPU
from tracer.model.tables import Integers, Table, where

GROWTH_PARTS = ("tensors", "shared", "heap_in_use", "heap_free", "workers_private", "untraced_shared", "other")
HEAP_PARTS = {"heap_in_use", "workers_private"}  # These have the memory that `--heap` can give a line.
_MANY_ARENAS = 4
_READINGS_IN_A_MEDIAN, _LEAST_MEDIANS = 3, 6


@dataclass
class Verdict:
    start_ns: int
    end_ns: int
    growth: dict[str, int]
    knows_heap: bool
    has_tensor_heap: bool = False  # Beside glibc's, so what that has freed counts as in use.
    has_many_arenas: bool = False  # The heap that was freed lies in the arenas of many threads.
    pinned_bytes: int = 0  # The part of the growth of tensors that is in lines which keep pinned ones.
    # The parts besides tensors that keep growing beyond what the sites explain, or that may.
    answers: dict[str, Answer] = field(default_factory=dict)
    causes: set[str] = field(default_factory=set)  # The parts for whose usual cause there is evidence.
    # The parts that rose steadily by --min-growth or more, which can be too small a share to be worth an answer.
    creeping: set[str] = field(default_factory=set)
    # The heap in use rose by a notable share, in both halves, but too unevenly to be judged as growing.
    may_be_rising: bool = False
    grew_much: bool = False  # All the parts together grew by a serious share, whether or not any of them leaks.
    # For each device: its allocated and reserved bytes, at the start and at the end.
    devices: dict[int, dict[str, tuple[int | None, int]]] = field(default_factory=dict)
    driver: tuple[int | None, int] | None = None

    @property
    def total(self) -> int:
        return sum(self.growth.values())


def _first_and_last(readings: Table) -> tuple[int | None, int]:
    """Sums the two readings over processes. A device reports nothing until its first event."""
    times = readings["read_ns"]
    first, last = (int(readings["value"][times == time].sum()) for time in (times.min(), times.max()))
    return (first if times.min() < times.max() else None), last


def _both(one: tuple[int | None, int], other: tuple[int | None, int]) -> tuple[int | None, int]:
    return (None if one[0] is None or other[0] is None else one[0] + other[0]), one[1] + other[1]


def added(whole: Verdict, part: Verdict) -> Verdict:
    """Adds another recording's verdict to `whole`, in place."""
    whole.start_ns, whole.end_ns = min(whole.start_ns, part.start_ns), max(whole.end_ns, part.end_ns)
    whole.growth = {name: whole.growth[name] + part.growth[name] for name in GROWTH_PARTS}
    whole.knows_heap &= part.knows_heap
    whole.has_tensor_heap |= part.has_tensor_heap
    whole.has_many_arenas |= part.has_many_arenas
    whole.may_be_rising |= part.may_be_rising
    whole.grew_much |= part.grew_much
    whole.pinned_bytes += part.pinned_bytes
    whole.causes |= part.causes
    whole.creeping |= part.creeping
    whole.answers |= {name: each for name, each in part.answers.items() if whole.answers.get(name) is not Answer.LEAK}
    for device, levels in part.devices.items():
        own = whole.devices.setdefault(device, {})
        own |= {name: _both(own.get(name, (0, 0)), level) for name, level in levels.items()}
    whole.driver = _both(whole.driver or (0, 0), part.driver) if part.driver else whole.driver
    return whole


def _steadied(series: Series) -> Series:
    """A process runs on while it is read, so a single reading can be far off in either direction."""
    if (count := len(series) // _READINGS_IN_A_MEDIAN) < _LEAST_MEDIANS:
        return series
    groups = np.array_split(np.arange(len(series)), count)
    return series[np.array([group[np.argsort(series.levels[group])[len(group) // 2]] for group in groups])]


def _change(series: Series, rising_ns: int | None) -> int:
    """Compares the medians of the first and last thirds. Growth that goes on is extended to the whole time."""
    third = max(1, len(series) // 3)
    change, apart_ns = (np.median(each[-third:]) - np.median(each[:third]) for each in (series.levels, series.times_ns))
    if not rising_ns:
        return round(change)
    # Growth that came in a jump would be extended beyond anything that was read.
    return round(min(change / apart_ns, np.ptp(series.levels) / series.span_ns) * rising_ns)


def _least_rise(levels: Integers) -> float:
    """Returns the lesser of the steps between the medians of the thirds."""
    return min(np.diff([np.median(each) for each in np.array_split(levels, min(3, len(levels)))]))


def _lies_above(thirds: Sequence[Integers]) -> bool:
    return bool(thirds[-1].min() > thirds[0].max())


class _Host:
    """Judges the parts of one recording's host memory."""

    def __init__(self, parts: HostParts, judges: dict[int, ProcessJudge], leaks: Sequence[Leak], least: int) -> None:
        self._parts, self._judges, self._leaks = parts, judges, [each for each in leaks if each.trend is Trend.GROWING]
        times = parts.times_ns
        self._work = sum((each.stacks.clock.at(times, times).work for each in judges.values()), start=0.0 * times)
        self._work = self._work if np.ptp(self._work) else (times - times[0]).astype(float)
        # There are then few readings, and a leak of rare blocks may fall between all the windows.
        self._has_gaps = any(each.stacks.evidence.ledger.closed for each in judges.values())
        self._least = least
        self._notable, self._serious = (max(least, share * parts.resident) for share in (NOTABLE_SHARE, SERIOUS_SHARE))
        ends = [*times[[0, -1]], *(time for each in judges.values() for time in each.stacks.clock.times_ns[[0, -1]])]
        self._span_ns = int(np.ptp(ends))
        growth = dict.fromkeys(GROWTH_PARTS, 0)
        self.verdict = Verdict(int(min(ends)), int(max(ends)), growth, parts.knows_heap, parts.has_tensor_heap)

    def _series(self, levels: Integers) -> Series:
        return Series(self._parts.times_ns, self._work, levels.astype(float))

    def _steady(self, size: float) -> Integers:
        times = self._parts.times_ns
        return (size * ((times - times[0]) / self._span_ns)).astype(np.int64)

    def _may_be_rising(self, levels: Integers) -> bool:
        return self.verdict.growth["heap_in_use"] >= self._notable and _least_rise(levels) >= self._notable / 4

    def _may_have_missed(self, levels: Integers) -> bool:
        """On a busy host the scans and malloc's windows are few, so the heap is not cleared by having no line."""
        followed = [each for each in self._parts.view.processes.values() if each.has_heap]
        if not followed:
            return False
        growth = self.verdict.growth
        if max(each.heap_scans for each in followed) < ENOUGH_SCANS and any(each.python for each in followed):
            return growth["heap_in_use"] + max(0, growth["heap_free"]) >= self._least
        return self._may_be_rising(levels)

    def _judge(self, part: str, levels: Integers, explained: float) -> None:
        """`explained` is the growth that is the objects of listed tensors."""
        verdict, series = self.verdict, self._series(levels)
        trend, thirds = judge(_steadied(series)).trend, np.array_split(levels, min(3, len(levels)))
        # However unevenly it grew, growth that is large and went on into the last third is no all-clear.
        goes_on = _least_rise(levels) >= self._serious / 4
        # A few readings cannot show that it has stopped.
        goes_on |= len(levels) < _LEAST_MEDIANS and _lies_above(thirds)
        rising_ns = series.span_ns if goes_on or trend is not Trend.FLAT else None
        verdict.growth[part] = _change(series, self._span_ns if trend is Trend.GROWING else rising_ns)
        rest = verdict.growth[part] - 2 * explained
        if trend is Trend.GROWING and rest >= self._least:
            verdict.creeping.add(part)
        if trend is Trend.GROWING and rest >= self._notable:
            verdict.answers[part] = Answer.LEAK if rest >= self._serious else Answer.UNDECIDED
            verdict.causes.add(part)
        elif rest >= self._serious and (goes_on or (part == "heap_in_use" and self._has_gaps and _lies_above(thirds))):
            verdict.answers[part] = Answer.UNDECIDED
        if part in ("workers_private", "shared", "other") and rest >= self._serious and _lies_above(thirds):
            verdict.causes.add(part)

    def judge(self, min_growth: int) -> Verdict:
        verdict, levels = self.verdict, self._parts.levels()
        for number, each in self._judges.items():
            gained = each.tensor_growth(CPU)
            verdict.growth["tensors"] += gained
            pinned = min(max(0, gained), each.pinned_growth())
            verdict.pinned_bytes += pinned
            if each.stacks.evidence.ledger.closed:
                heap = "workers_private" if number in self._parts.workers else "heap_in_use"
                levels[heap] -= self._steady(gained - pinned)
                levels["untraced_shared"] -= self._steady(pinned)
        objects = sum(each.cost - each.grown_bytes for each in self._leaks if each.cost >= min_growth)
        for part, own in levels.items():
            self._judge(part, own, objects if part == "heap_in_use" else 0.0)
        verdict.may_be_rising = len(levels["heap_in_use"]) > 1 and self._may_be_rising(levels["heap_in_use"])
        if self._may_have_missed(levels["heap_in_use"]):
            verdict.answers.setdefault("heap_in_use", Answer.UNDECIDED)
        if verdict.has_tensor_heap and "heap_in_use" in verdict.answers:
            verdict.answers["heap_in_use"] = Answer.UNDECIDED
        # Pages of a tensor that were never touched are not resident, and that is no shrinking of the heap.
        untouched = max(
            min(0, verdict.growth["heap_in_use"]), -max(0, verdict.growth["tensors"] - verdict.pinned_bytes)
        )
        verdict.growth["heap_in_use"] -= untouched
        verdict.growth["other"] += untouched
        # The kernel can reclaim mapped files, and shared blocks have sites of their own.
        for part in ("other", "shared"):
            verdict.answers.pop(part, None)
        if not self._parts.has_loader:
            verdict.causes.discard("shared")
        self._judge_fragmentation()
        self._confine_untraced_shared()
        verdict.grew_much = verdict.total >= self._serious
        return verdict

    def _confine_untraced_shared(self) -> None:
        """Shared blocks may be untouched or in files, and pages of a mapping that was there already are no leak."""
        verdict, part = self.verdict, "untraced_shared"
        resident, mapped = (self._series(self._parts.total(each)) for each in (Gauge.SHARED_RESIDENT, Gauge.MAPPED))
        verdict.growth[part] = max(0, min(verdict.growth[part], _change(resident, self._span_ns)))
        if verdict.growth[part] < self._notable or 2 * _change(mapped, self._span_ns) < verdict.growth[part]:
            verdict.answers.pop(part, None)
            verdict.causes.discard(part)
        elif self._has_gaps and part in verdict.answers:
            # It may be the batches of a loader's queue, which fall between the windows.
            verdict.answers[part] = Answer.UNDECIDED

    def _judge_fragmentation(self) -> None:
        """Free heap also grows as a cache turns over or requests vary. It is lost only where kept blocks split it."""
        verdict = self.verdict
        rate = 1e9 * verdict.growth["heap_free"] / self._span_ns
        has_piles = any(each.blocks_per_second and each.cost_per_second < rate / 4 for each in self._leaks)
        verdict.has_many_arenas = self._parts.arenas >= _MANY_ARENAS and verdict.growth["heap_free"] >= self._serious
        if "heap_free" in verdict.answers and (has_piles or "heap_in_use" in verdict.causes):
            verdict.causes.add("heap_free")
        else:
            verdict.answers.pop("heap_free", None)
            verdict.causes.discard("heap_free")


def _add_devices(verdict: Verdict, rows: Table, judges: Sequence[ProcessJudge]) -> None:
    for gauge in (Gauge.ALLOCATED, Gauge.RESERVED):
        for device in np.unique(rows["device"][rows["gauge"] == gauge]).tolist():
            first, last = _first_and_last(rows[(rows["gauge"] == gauge) & (rows["device"] == device)])
            if gauge == Gauge.ALLOCATED and first is not None and judges:
                # The two readings fall anywhere in a step.
                first = last - sum(each.tensor_growth(device) for each in judges)
            verdict.devices.setdefault(device, {})[gauge.name.lower()] = first, last
    if len(driver := where(rows, rows["gauge"] == Gauge.DRIVER)):
        verdict.driver = _first_and_last(driver)


def verdict_of(
    parts: HostParts, of_devices: Table, judges: dict[int, ProcessJudge], leaks: Sequence[Leak], min_growth: int
) -> Verdict:
    """`judges` have judged all their stacks, and found `leaks`."""
    verdict = _Host(parts, judges, leaks, min_growth).judge(min_growth)
    _add_devices(verdict, of_devices, list(judges.values()))
    return verdict
