"""Sites whose live bytes keep growing."""

import enum
from collections import Counter, defaultdict
from dataclasses import dataclass, field

import numpy as np

from tracer.analysis.leaks.bursts import Burst, find_bursts
from tracer.analysis.leaks.floors import Floors, Series, Window
from tracer.analysis.leaks.trend import BINS, Growth, find_growth
from tracer.analysis.replay.grouping import Key, Tally
from tracer.analysis.replay.timeline import changes
from tracer.analysis.replay.view import Replay, View
from tracer.model.census import Hold
from tracer.model.codes import State
from tracer.model.definitions import Holding, Process
from tracer.model.tables import Table, estimated_bytes, where

DEFAULT_MIN_GROWTH = 1 << 20
# A program frees everything on its way out, leaks too. That is taken to last this long at most.
_TEARDOWN_NS = 5_000_000_000
_LEAST_SAMPLES = 4
_TEARDOWN_BINS = BINS // 24


class Kind(enum.StrEnum):
    NEVER_FREED = "never_freed"
    FREED_LATE = "freed_late"
    GROWING_BUFFER = "growing_buffer"
    LEVELLED_OFF = "levelled_off"


@dataclass
class Leak:
    kind: Kind
    device: int
    live_bytes: int = 0
    live_blocks: int = 0
    bytes_per_second: float = 0.0
    burst_bytes: int = 0  # The most that was freed at once.
    margin: float | None = None  # Of an estimate, as a fraction of it.
    holdings: list[Holding] = field(default_factory=list)
    pids: list[int] = field(default_factory=list)
    bytes_by_stack: Counter[int] = field(default_factory=Counter)

    @property
    def stack(self) -> int:
        return self.bytes_by_stack.most_common(1)[0][0]

    def absorb(self, other: "Leak") -> None:
        for name in ("live_bytes", "live_blocks", "bytes_per_second", "holdings", "pids", "bytes_by_stack"):
            setattr(self, name, getattr(self, name) + getattr(other, name))
        self.burst_bytes = max(self.burst_bytes, other.burst_bytes)


def _has_ended(view: View, process: Process) -> bool:
    return process.end_ns is not None and process.end_ns <= view.end_ns


def working_windows(view: View) -> dict[int, Window]:
    """When each process was at work."""
    if len(parts := view.parts()) > 1:
        return {n: window for part in parts for n, window in working_windows(part).items()}
    windows = {}
    for number, process in view.processes.items():
        if process.first_allocation_ns is not None:
            start, end = max(view.start_ns, process.first_allocation_ns), view.end_ns
            if _has_ended(view, process):
                end = min(end, max(process.last_allocation_ns or 0, (process.end_ns or 0) - _TEARDOWN_NS))
            if end > start:
                windows[number] = Window(start, end)
    spans = {number: window.end_ns - window.start_ns for number, window in windows.items()}
    longest = max(spans.values(), default=0)

    def matters(number: int) -> bool:
        """A worker that lasted an epoch and left has given everything back."""
        process = view.processes[number]
        # With no ending, it is only its recording that stopped before another.
        left = _has_ended(view, process) and process.ending not in ("oom_kill", None)
        return not left or process.pid == view.definitions.recording.root_pid or 2 * spans[number] >= longest

    return {number: window for number, window in windows.items() if matters(number)}


def _last_working_bin(series: Series, may_tear_down: bool) -> int:
    """A program may drop its data when its work is done, and then allocate a little on its way out."""
    before = BINS - 1 - _TEARDOWN_BINS
    collapsed = np.flatnonzero(series.floors[before:] < series.floors[before] // 2)
    return before + int(collapsed[0]) - 1 if may_tear_down and len(collapsed) else BINS - 1


def _kind(series: Series, growth: Growth, last: int) -> Kind:
    if growth.levelled_off:
        return Kind.LEVELLED_OFF
    thirds = np.array_split(series.counts[min(growth.first_bin, last - 2) : last + 1], 3)
    return Kind.NEVER_FREED if thirds[2].min() > thirds[1].min() else Kind.GROWING_BUFFER


class _Evidence:
    """One pass over the trace. Keys are a process, a site and a device."""

    def __init__(self, view: View) -> None:
        self._view = view
        self.windows = working_windows(view)
        self.stacks: dict[Key, Counter[int]] = defaultdict(Counter)
        self.bursts: dict[Key, list[Burst]] = defaultdict(list)
        self._weights, self._older = Tally("weight"), Tally("count")
        floors, replay = Floors(self.windows, view.sites.of_stack), Replay(view)
        for step in replay:
            floors.add(changes(step))
            self._weigh(step.ended)
            older = where(step.ended, (step.ended["census"] != 0) & (step.ended["state"] == State.FREED))
            self._older.add([older["process"], older["device"], older["bytes"]], count=1)
            for burst in find_bursts(view, where(step.ended, step.ended["census"] == 0)):
                if burst.end_ns < self._end_of_work(burst.process):
                    self.bursts[self._key(burst.process, burst.stack, burst.device)].append(burst)
        self._live = replay.live()
        self._weigh(self._live)
        for (number, stack, device), sums in self._weights.items():
            self.stacks[self._key(number, stack, device)][stack] = sums["weight"]
        self.series = {key: series for key, series in floors.series().items() if key in self.stacks}

    def _end_of_work(self, number: int) -> int:
        """However long a program takes to exit, what it frees after its last allocation is its teardown."""
        process, end_ns = self._view.processes[number], self.windows[number].end_ns if number in self.windows else 0
        return min(end_ns, process.last_allocation_ns or 0) if _has_ended(self._view, process) else end_ns

    def _key(self, process: int, stack: int, device: int) -> Key:
        return process, int(self._view.sites.of_stack[stack]), device

    def _weigh(self, rows: Table) -> None:
        """Among a site's stacks, the one to show is the one whose bytes stayed longest."""
        view = self._view
        stayed = np.minimum(rows["end_ns"], view.end_ns) - np.maximum(rows["alloc_ns"], view.start_ns) + 1
        weight = estimated_bytes(rows) * (stayed / (view.end_ns - view.start_ns + 1)) * (rows["census"] == 0)
        rows, weight = where(rows, weight >= 1), weight[weight >= 1]
        self._weights.add([rows["process"], rows["stack"], rows["device"]], weight=weight)

    def _live_at(self, key: Key) -> Table:
        (process, site, device), live = key, self._live
        own = (live["process"] == process) & (live["device"] == device)
        return where(live, own & (self._view.sites.of_stack[live["stack"]] == site))

    def estimated_blocks(self, key: Key, sampled: int) -> int:
        weights = self._live_at(key)["weight"]
        return round(sampled * float(weights.mean())) if len(weights) else sampled

    def only_replaces_older_blocks(self, key: Key) -> bool:
        """As a full queue does: for each block that it gains, one of that size from before the recording goes."""
        (process, _, device), live, freed = key, self._live_at(key), dict(self._older.items())
        sizes = Counter(live["bytes"].tolist())
        replaced = sum(
            size * min(count, freed.get((process, device, size), {"count": 0})["count"])
            for size, count in sizes.items()
        )
        return replaced > 0.8 * int(live["bytes"].sum())


def _judge(view: View, evidence: _Evidence, key: Key) -> tuple[Leak, int] | None:
    """What one site of one process does, and by how many bytes."""
    (number, site, device), series = key, evidence.series[key]
    process = view.processes[number]
    last = _last_working_bin(series, _has_ended(view, process) or view.definitions.recording.launched)
    growth, bursts = find_growth(series.floors[: last + 1]), evidence.bursts.get(key)
    leak = Leak(Kind.FREED_LATE, device, int(series.levels[last]), int(series.counts[last]))
    leak.pids, leak.bytes_by_stack = [process.pid], evidence.stacks[key]
    leak.holdings = [
        each for each in view.definitions.holdings if each.process == number and view.sites.of_stack[each.stack] == site
    ]
    leak.burst_bytes = max((burst.bytes for burst in bursts or ()), default=0)
    # After an early burst, the next pile looks like any other growth.
    if bursts and not (growth and series.floors[last] > 4 * leak.burst_bytes and growth.first_bin < BINS // 3):
        leak.bytes_per_second = 1e9 * sum(each.bytes for each in bursts) / sum(each.piling_ns for each in bursts)
        return leak, leak.burst_bytes
    if growth is None or evidence.only_replaces_older_blocks(key):
        return None
    if view.definitions.recording.sample_bytes:
        # Under sampling, a site that only churns has a few blocks live now and then, by chance.
        if (
            leak.live_blocks < _LEAST_SAMPLES
            and leak.live_bytes < _LEAST_SAMPLES * view.definitions.recording.sample_bytes
        ):
            return None
        leak.margin = 2 * min(1.0, view.definitions.recording.sample_bytes / max(1, leak.live_bytes)) ** 0.5
    held: Counter[str] = Counter()
    for each in leak.holdings:
        held[each.kind] += each.bytes
    if held[Hold.CYCLE] <= held[Hold.PATH] + held[Hold.NATIVE]:
        leak.kind = _kind(series, growth, last)
    leak.live_blocks = evidence.estimated_blocks(key, leak.live_blocks)
    leak.bytes_per_second = growth.bytes_per_bin / evidence.windows[number].bin_ns * 1e9
    return leak, int(min(growth.bytes, leak.live_bytes))


def find_leaks(view: View, min_growth: int = DEFAULT_MIN_GROWTH) -> list[Leak]:
    """Of the processes that were seen without gaps. A site that does the same in several processes is one leak."""
    evidence = _Evidence(view)
    leaks: dict[tuple[int, int, Kind], Leak] = {}
    grown: Counter[tuple[int, int, Kind]] = Counter()
    for key in evidence.series:
        has_gaps = key[0] in view.coverage and view.coverage[key[0]].has_gaps
        if not has_gaps and (judged := _judge(view, evidence, key)):
            leak, size = judged
            same = key[1], leak.device, leak.kind
            grown[same] += size
            if leaks.setdefault(same, leak) is not leak:
                leaks[same].absorb(leak)
    return worst_first([leak for same, leak in leaks.items() if grown[same] >= min_growth])


def worst_first(leaks: list[Leak]) -> list[Leak]:
    return sorted(leaks, key=lambda leak: (leak.kind is Kind.LEVELLED_OFF, -leak.bytes_per_second))
