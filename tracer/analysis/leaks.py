"""Sites whose live bytes keep growing."""

import enum
from collections import Counter
from dataclasses import dataclass, field

import numpy as np

from tracer.analysis.floors import Floors, Series, Window
from tracer.analysis.grouping import Key, Tally
from tracer.analysis.growth import BINS, Growth, find_growth
from tracer.analysis.timeline import changes
from tracer.analysis.view import Replay, View
from tracer.model.definitions import Process
from tracer.model.tables import Table, where

DEFAULT_MIN_GROWTH = 1 << 20
# A program frees everything on its way out, leaks too. That is taken to last this long at most.
_TEARDOWN_NS = 1_500_000_000
_TEARDOWN_BINS = BINS // 24


class Kind(enum.StrEnum):
    NEVER_FREED = "never_freed"
    GROWING_BUFFER = "growing_buffer"
    LEVELLED_OFF = "levelled_off"


@dataclass
class Leak:
    kind: Kind
    device: int
    live_bytes: int = 0
    live_blocks: int = 0
    bytes_per_second: float = 0.0
    pids: list[int] = field(default_factory=list)
    bytes_by_stack: Counter[int] = field(default_factory=Counter)

    @property
    def stack(self) -> int:
        return self.bytes_by_stack.most_common(1)[0][0]


def _has_ended(view: View, process: Process) -> bool:
    return process.end_ns is not None and process.end_ns <= view.end_ns


def _windows(view: View) -> dict[int, Window]:
    """When each process was at work."""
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
        left = _has_ended(view, process) and process.ending != "oom_kill"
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


def find_leaks(view: View, min_growth: int = DEFAULT_MIN_GROWTH) -> list[Leak]:
    """Worst first."""
    windows, sites = _windows(view), view.sites
    floors, replay, byte_seconds = Floors(windows, sites.of_stack), Replay(view), Tally("weight")

    def weigh(rows: Table) -> None:
        """Among a site's stacks, the one to show is the one whose bytes stayed longest."""
        stayed = np.minimum(rows["end_ns"], view.end_ns) - np.maximum(rows["alloc_ns"], view.start_ns) + 1
        weight = rows["bytes"] * (stayed / (view.end_ns - view.start_ns + 1))
        rows, weight = where(rows, weight >= 1), weight[weight >= 1]
        byte_seconds.add([rows["process"], rows["stack"], rows["device"]], weight=weight)

    for step in replay:
        floors.add(changes(step))
        weigh(step.ended)
    weigh(replay.live())
    stacks: dict[Key, Counter[int]] = {}
    for (number, stack, device), sums in byte_seconds.items():
        stacks.setdefault((number, int(sites.of_stack[stack]), device), Counter())[stack] = sums["weight"]

    leaks: dict[tuple[int, int, Kind], Leak] = {}
    grown: Counter[tuple[int, int, Kind]] = Counter()
    for key, series in floors.series().items():
        number, site, device = key
        process = view.processes[number]
        last = _last_working_bin(series, _has_ended(view, process) or view.definitions.recording.launched)
        growth = find_growth(series.floors[: last + 1])
        if growth is None or key not in stacks:
            continue
        kind = _kind(series, growth, last)
        leak = leaks.setdefault((site, device, kind), Leak(kind, device))
        leak.live_bytes += int(series.levels[last])
        leak.live_blocks += int(series.counts[last])
        leak.bytes_per_second += growth.bytes_per_bin / windows[number].bin_ns * 1e9
        leak.pids.append(process.pid)
        leak.bytes_by_stack += stacks[key]
        grown[site, device, kind] += int(min(growth.bytes, series.levels[last]))
    listed = [leak for key, leak in leaks.items() if grown[key] >= min_growth]
    return sorted(listed, key=lambda leak: (leak.kind is Kind.LEVELLED_OFF, -leak.bytes_per_second))
