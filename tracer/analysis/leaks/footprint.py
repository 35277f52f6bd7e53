"""Keeps a process's memory by the kernel's or its allocator's count, as a check on an estimate."""

from collections import defaultdict

import numpy as np

from tracer.analysis.leaks.series import Series
from tracer.model.codes import IN_USE_GAUGES, RESIDENT_GAUGES, Gauge
from tracer.model.devices import CPU
from tracer.model.tables import Table

# Where no block is seen, a library's cache that fills looks like a leak. These shares of the resident memory are
# the growth that is worth a second look, and the growth that is a leak.
NOTABLE_SHARE, SERIOUS_SHARE = 0.01, 0.05
_MOST_READINGS = 512


class Footprint:
    def __init__(self) -> None:
        # By device, then by time: bytes in use and bytes mapped.
        self._readings: dict[int, dict[int, list[int]]] = defaultdict(dict)
        self._resident: dict[int, int] = {}

    @property
    def resident(self) -> int:
        return sum(self._resident.values())

    def add(self, gauges: Table, since_ns: int) -> None:
        for time_ns, value, _, device, gauge in gauges.tolist():
            if gauge in (Gauge.ALLOCATED, Gauge.ALLOCATED_FLOOR):
                # A GPU's level swings by all of a step's activations, and only its floor shows growth.
                reading = self._readings[device].setdefault(time_ns, [value, value])
                reading[:] = [min(value, reading[0])] * 2
            elif gauge in IN_USE_GAUGES or gauge == Gauge.MAPPED:
                reading = self._readings[CPU].setdefault(time_ns, [0, 0])
                reading[gauge == Gauge.MAPPED] += value * IN_USE_GAUGES.get(gauge, 1)
            if gauge in RESIDENT_GAUGES:
                self._resident[gauge] = value
        for device, readings in self._readings.items():
            if len(readings) > _MOST_READINGS:
                times = np.array(list(readings))
                wanted = np.linspace(np.clip(since_ns, times[0], times[-1]), times[-1], _MOST_READINGS // 2)[:-1]
                spread = np.unique(np.searchsorted(times, wanted))
                if device != CPU:
                    levels = np.array([in_use for in_use, _ in readings.values()])
                    spread = np.array([at[levels[at].argmin()] for at in np.split(np.arange(len(times)), spread)[1:]])
                self._readings[device] = {time: readings[time] for time in times[[*spread, -1]].tolist()}

    def series(self, device: int, clock: Series) -> tuple[Series, Series]:
        """Returns the bytes in use, and those that are mapped, which include pages that were never touched."""
        readings = [(time, *levels) for time, levels in self._readings[device].items()]
        table = np.array(readings, np.int64).reshape(-1, 3)
        times, in_use, mapped = table[(table[:, 0] >= clock.times_ns[0]) & (table[:, 0] <= clock.times_ns[-1])].T
        return clock.at(times, in_use), clock.at(times, mapped)
