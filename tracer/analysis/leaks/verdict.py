"""Measures how much the processes grew, and what kind of memory that was."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from tracer.analysis.leaks.working import working_times
from tracer.analysis.replay.batch import Batch
from tracer.analysis.replay.scan import Analysis, LiveAt
from tracer.analysis.replay.sharing import distinct_blocks
from tracer.analysis.replay.view import View
from tracer.model.codes import DEVICE_GAUGES, Domain, Gauge, Provider
from tracer.model.devices import CPU
from tracer.model.schema import GAUGE, OPEN
from tracer.model.tables import Table, empty, estimated_bytes, join, where

_GROWTH_PARTS = ("tensors", "shared", "heap_in_use", "heap_free", "workers_private", "other")
# The first reading is taken as the probes go live, and the last just after they stop.
_SLACK_NS = 1_000_000_000


@dataclass
class Verdict:
    start_ns: int
    end_ns: int
    growth: dict[str, int]
    knows_heap: bool
    # For each device: its allocated and reserved bytes, at the start and at the end.
    devices: dict[int, dict[str, tuple[int | None, int]]] = field(default_factory=dict)
    driver: tuple[int | None, int] | None = None

    @property
    def total(self) -> int:
        return sum(self.growth.values())


def _levels(view: View, readings: Table, live: Table, kept: Table) -> Counter[str]:
    """Splits one reading into parts. Together they are the anonymous, file and shared memory of all processes."""

    def total(*gauges: Gauge) -> int:
        return int(readings["value"][np.isin(readings["gauge"], gauges)].sum())

    # Between windows nothing is known of a step's own blocks, so only what was kept stands for the traced ones.
    in_windows = np.isin(live["process"], [number for number, each in view.coverage.items() if each.has_gaps])
    live = join([where(live, ~in_windows | (live["census"] != 0)), kept], live.dtype)
    live = where(live, (live["device"] == CPU) & np.isin(live["process"], readings["process"]))
    live = where(live, live["domain"] == Domain.TENSOR)
    own = where(live, live["source"] != Provider.SHARED)
    sizes = estimated_bytes(own)
    in_workers = np.isin(own["process"], readings["process"][readings["gauge"] == Gauge.PRIVATE])
    return Counter(
        tensors=int(sizes.sum()),
        shared=int(estimated_bytes(distinct_blocks(where(live, live["source"] == Provider.SHARED))).sum()),
        heap_in_use=total(Gauge.ANONYMOUS, Gauge.SWAP) - total(Gauge.HEAP_FREE) - int(sizes[~in_workers].sum()),
        heap_free=total(Gauge.HEAP_FREE),
        workers_private=total(Gauge.PRIVATE) - int(sizes[in_workers].sum()),
        other=total(Gauge.FILE),
    )


def _first_and_last(readings: Table) -> tuple[int | None, int]:
    """Sums the two readings over processes. A device reports nothing until its first event."""
    times = readings["read_ns"]
    first, last = (int(readings["value"][times == time].sum()) for time in (times.min(), times.max()))
    return (first if times.min() < times.max() else None), last


def _both(one: tuple[int | None, int], other: tuple[int | None, int]) -> tuple[int | None, int]:
    return (None if one[0] is None or other[0] is None else one[0] + other[0]), one[1] + other[1]


def added(whole: Verdict, part: Verdict) -> Verdict:
    whole.start_ns, whole.end_ns = min(whole.start_ns, part.start_ns), max(whole.end_ns, part.end_ns)
    whole.growth = {name: whole.growth[name] + part.growth[name] for name in _GROWTH_PARTS}
    whole.knows_heap &= part.knows_heap
    for device, levels in part.devices.items():
        own = whole.devices.setdefault(device, {})
        own |= {name: _both(own.get(name, (0, 0)), level) for name, level in levels.items()}
    whole.driver = _both(whole.driver or (0, 0), part.driver) if part.driver else whole.driver
    return whole


class MemoryReadings(Analysis):
    """Finds the first and the last reading of one recording, within the time for which its processes worked."""

    tables = ("gauges",)

    def __init__(self, view: View, part: View) -> None:
        super().__init__(view)
        working = working_times(part).values()
        first_work_ns = min((each.start_ns for each in working), default=part.start_ns)
        # A process that was there before us counts from the first reading, whenever it first allocates.
        was_running = any(process.gap_start_ns is None for process in part.processes.values())
        self.start_ns = part.start_ns if was_running else first_work_ns
        self.end_ns = min(max((each.end_ns for each in working), default=OPEN), part.end_ns)
        self._latest_ns = self.end_ns + (_SLACK_NS if self.end_ns >= part.trace.end_ns else 0)
        self._processes = list(part.processes)
        self.first = self.last = empty(GAUGE)
        self.of_devices: list[Table] = []

    def add(self, batch: Batch) -> None:
        rows = batch.chunk["gauges"]
        in_range = (rows["read_ns"] >= self.start_ns) & (rows["read_ns"] <= self._latest_ns)
        rows = where(rows, in_range & np.isin(rows["process"], self._processes))
        is_of_device = np.isin(rows["gauge"], DEVICE_GAUGES)
        self.of_devices.append(where(rows, is_of_device))
        if len(rows := where(rows, ~is_of_device)):
            self.first = self.first if len(self.first) else where(rows, rows["read_ns"] == rows["read_ns"][0])
            self.last = where(rows, rows["read_ns"] == rows["read_ns"][-1])

    def moments(self, part: View) -> list[LiveAt]:
        """Returns what finds the blocks that were live at the two readings, if there are two."""
        times = [int(rows["read_ns"][0]) for rows in (self.first, self.last) if len(rows)]
        # Threads and devices have no share in the verdict.
        whole = part.derive(tids=(), devices=())
        return [LiveAt(whole, min(part.trace.end_ns, time)) for time in times] if len(set(times)) == 2 else []


def verdict_of(view: View, readings: MemoryReadings, moments: Sequence[LiveAt], kept: Table) -> Verdict:
    first, last = readings.first, readings.last
    start_ns, end_ns = int(first["read_ns"][0]), int(last["read_ns"][0])
    # What was kept is of the whole range, and the readings may span less.
    kept = kept.copy()
    kept["weight"] *= min(1, np.int64(end_ns - start_ns) / max(1, readings.end_ns - readings.start_ns))
    before, after = _levels(view, first, moments[0].live(), kept[:0]), _levels(view, last, moments[1].live(), kept)
    growth = {part: after[part] - before[part] for part in _GROWTH_PARTS}
    # Pages of a tensor that were never touched are not resident, and that is no shrinking of the heap.
    untouched = max(min(0, growth["heap_in_use"]), -max(0, growth["tensors"]))
    growth["heap_in_use"] -= untouched
    growth["other"] += untouched
    verdict = Verdict(start_ns, end_ns, growth, Gauge.HEAP_FREE in last["gauge"])
    rows = join(readings.of_devices, GAUGE)
    for gauge in (Gauge.ALLOCATED, Gauge.RESERVED):
        for device in np.unique(rows["device"][rows["gauge"] == gauge]).tolist():
            own = rows[(rows["gauge"] == gauge) & (rows["device"] == device)]
            verdict.devices.setdefault(device, {})[gauge.name.lower()] = _first_and_last(own)
    if len(driver := where(rows, rows["gauge"] == Gauge.DRIVER)):
        verdict.driver = _first_and_last(driver)
    return verdict
