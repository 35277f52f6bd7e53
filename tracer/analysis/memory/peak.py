"""The high-water mark, and what was live at it."""

import dataclasses
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field

import numpy as np

from tracer.analysis.memory.keys import Keys
from tracer.analysis.replay.grouping import Tally
from tracer.analysis.replay.timeline import SharedOnce, changes, distinct_blocks
from tracer.analysis.replay.view import Replay, Step, View
from tracer.model.schema import ALLOCATION
from tracer.model.tables import Table, empty, estimated_bytes, sorted_by


@dataclass
class Level:
    """One device's live bytes: now, and at their highest."""

    live_bytes: int = 0
    peak_bytes: int = 0
    peak_ns: int = 0


class Levels:
    def __init__(self, view: View) -> None:
        self._start_ns = view.start_ns
        self._once = SharedOnce()
        self.by_device: dict[int, Level] = {}

    def add(self, step: Step) -> None:
        changed = changes(step)
        deltas, devices = self._once.deltas(changed), changed["device"]
        for device in np.flatnonzero(np.bincount(devices)).tolist():
            level, own = self.by_device.setdefault(device, Level()), devices == device
            totals = level.live_bytes + np.cumsum(deltas[own])
            highest = int(totals.argmax())
            if totals[highest] > level.peak_bytes:
                level.peak_bytes = int(totals[highest])
                level.peak_ns = max(self._start_ns, int(changed.time_ns[own][highest]))
            level.live_bytes = int(totals[-1])


@dataclass
class Share:
    key: dict[str, Hashable]
    stack: int  # The one that has the most of its bytes.
    bytes: int = 0
    count: int = 0


@dataclass
class Peak:
    device: int | None = None
    bytes: int = 0
    time_ns: int | None = None
    live: Table = field(default_factory=lambda: empty(ALLOCATION))
    other_devices: dict[int, int] = field(default_factory=dict)


def shares(view: View, live: Table, names: Sequence[str] = ("site",)) -> list[Share]:
    """Largest first."""
    tally, keys = Tally("bytes", "count"), Keys(view, names)
    tally.add(keys.columns(live), bytes=estimated_bytes(live), count=np.round(live["weight"]))
    found: dict[tuple[Hashable, ...], Share] = {}
    for numbers, sums in sorted(tally.items(), key=lambda item: -item[1]["bytes"]):
        key = keys.values(numbers)
        share = found.setdefault(tuple(key.values()), Share(key, numbers[0]))
        share.bytes += sums["bytes"]
        share.count += sums["count"]
    return sorted(found.values(), key=lambda share: -share.bytes)


def live_at(view: View, time_ns: int) -> Table:
    replay = Replay(View(view.trace, dataclasses.replace(view.selection, since_ns=time_ns, until_ns=time_ns)))
    for _ in replay:
        pass
    return sorted_by(replay.live(), "id")


def find_peak(view: View) -> Peak:
    levels = Levels(view)
    for step in Replay(view):
        levels.add(step)
    peaks = {device: level.peak_bytes for device, level in levels.by_device.items() if level.peak_bytes}
    if not peaks:
        return Peak()
    device = max(peaks, key=lambda device: peaks[device])
    time_ns = levels.by_device[device].peak_ns
    live = live_at(view, time_ns)
    return Peak(
        device,
        peaks.pop(device),
        time_ns,
        distinct_blocks(live[live["device"] == device]),
        peaks,
    )
