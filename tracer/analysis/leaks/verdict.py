"""How much the processes grew, and what kind of memory that was."""

from collections import Counter
from dataclasses import dataclass, field

import numpy as np

from tracer.analysis.memory.peak import live_at
from tracer.analysis.replay.timeline import distinct_blocks
from tracer.analysis.replay.view import Selection, View
from tracer.model.codes import DEVICE_GAUGES, Gauge, Provider
from tracer.model.devices import CPU
from tracer.model.schema import GAUGE
from tracer.model.tables import Table, empty, estimated_bytes, join, where

PARTS = ("tensors", "shared", "heap_in_use", "heap_free", "workers_private", "other")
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


def _levels(view: View, readings: Table, kept: Table) -> Counter[str]:
    """The parts at one moment. Together they are the anonymous, file and shared memory of every process."""

    def total(*gauges: Gauge) -> int:
        return int(readings["value"][np.isin(readings["gauge"], gauges)].sum())

    live = live_at(view, min(view.trace.end_ns, int(readings["read_ns"][0])))
    # Between windows nothing is known of a step's own blocks, so only what was kept stands for the traced ones.
    in_windows = np.isin(live["process"], [number for number, each in view.coverage.items() if each.has_gaps])
    live = join([where(live, ~in_windows | (live["census"] != 0)), kept], live.dtype)
    live = where(live, (live["device"] == CPU) & np.isin(live["process"], readings["process"]))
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
    """Summed over processes. A device reports nothing until its first event."""
    times = readings["read_ns"]
    first, last = (int(readings["value"][times == time].sum()) for time in (times.min(), times.max()))
    return (first if times.min() < times.max() else None), last


def _both(one: tuple[int | None, int], other: tuple[int | None, int]) -> tuple[int | None, int]:
    return (None if one[0] is None or other[0] is None else one[0] + other[0]), one[1] + other[1]


def added(whole: Verdict, part: Verdict) -> Verdict:
    whole.start_ns, whole.end_ns = min(whole.start_ns, part.start_ns), max(whole.end_ns, part.end_ns)
    whole.growth = {name: whole.growth[name] + part.growth[name] for name in PARTS}
    whole.knows_heap &= part.knows_heap
    for device, levels in part.devices.items():
        own = whole.devices.setdefault(device, {})
        own |= {name: _both(own.get(name, (0, 0)), level) for name, level in levels.items()}
    whole.driver = _both(whole.driver or (0, 0), part.driver) if part.driver else whole.driver
    return whole


def find_verdict(view: View, start_ns: int, end_ns: int, kept: Table) -> Verdict | None:
    """Between the first and the last reading within the times. Threads and devices have no share in it."""
    view = View(view.trace, Selection(view.selection.since_ns, view.selection.until_ns, pids=view.selection.pids))
    first = last = empty(GAUGE)
    devices = []
    end_ns += _SLACK_NS if end_ns >= view.trace.end_ns else 0
    for chunk in view.chunks(frozenset({"gauges"})):
        readings = view.select(chunk["gauges"])
        readings = where(readings, (readings["read_ns"] >= start_ns) & (readings["read_ns"] <= end_ns))
        of_devices = np.isin(readings["gauge"], DEVICE_GAUGES)
        devices.append(where(readings, of_devices))
        if len(readings := where(readings, ~of_devices)):
            first = first if len(first) else where(readings, readings["read_ns"] == readings["read_ns"][0])
            last = where(readings, readings["read_ns"] == readings["read_ns"][-1])
    if not len(first) or first["read_ns"][0] == last["read_ns"][0]:
        return None
    # What was kept is of the whole range, and the readings may span less.
    kept = kept.copy()
    kept["weight"] *= min(1, (last["read_ns"][0] - first["read_ns"][0]) / max(1, min(end_ns, view.end_ns) - start_ns))
    before, after = _levels(view, first, kept[:0]), _levels(view, last, kept)
    growth = {part: after[part] - before[part] for part in PARTS}
    # Pages of a tensor that were never touched are not resident, and that is no shrinking of the heap.
    untouched = max(min(0, growth["heap_in_use"]), -max(0, growth["tensors"]))
    growth["heap_in_use"] -= untouched
    growth["other"] += untouched
    verdict = Verdict(int(first["read_ns"][0]), int(last["read_ns"][0]), growth, Gauge.HEAP_FREE in last["gauge"])

    readings = join(devices, GAUGE)
    for gauge in (Gauge.ALLOCATED, Gauge.RESERVED):
        of_gauge = where(readings, readings["gauge"] == gauge)
        for device in np.unique(of_gauge["device"]).tolist():
            verdict.devices.setdefault(device, {})[gauge.name.lower()] = _first_and_last(
                of_gauge[of_gauge["device"] == device]
            )
    if len(driver := where(readings, readings["gauge"] == Gauge.DRIVER)):
        verdict.driver = _first_and_last(driver)
    return verdict
