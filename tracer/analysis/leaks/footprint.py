"""Measures how a process's memory grew by the kernel's or its allocator's count, as a check on an estimate."""

from collections import defaultdict
from typing import NamedTuple

import numpy as np

from tracer.model.codes import DEVICE_GAUGES, Gauge
from tracer.model.devices import CPU
from tracer.model.tables import Table

_MOST_READINGS = 256
_IN_USE = {Gauge.ANONYMOUS: 1, Gauge.SWAP: 1, Gauge.PRIVATE: 1, Gauge.HEAP_FREE: -1, Gauge.ALLOCATED: 1}


class Growth(NamedTuple):
    in_use: float
    most: float  # With pages that were never touched, and shared ones.


def _slope(times: list[int], values: list[int]) -> float:
    """Takes the median over pairs that are half of the readings apart, which a step's own swings do not move."""
    half = len(times) // 2
    spans = np.maximum(np.subtract(times[-half:], times[:half]), 1)
    return float(np.median(np.subtract(values[-half:], values[:half]) / spans))


class Footprints:
    def __init__(self) -> None:
        # By process and device, then by time: bytes in use and bytes mapped.
        self._readings: dict[tuple[int, int], dict[int, list[int]]] = defaultdict(dict)
        self.resident: dict[int, int] = {}

    def add(self, gauges: Table) -> None:
        resident: dict[int, dict[int, int]] = defaultdict(dict)
        for time_ns, value, process, device, gauge in gauges.tolist():
            if gauge in _IN_USE or gauge == Gauge.MAPPED:
                reading = self._readings[process, device if gauge in DEVICE_GAUGES else CPU].setdefault(time_ns, [0, 0])
                reading[gauge == Gauge.MAPPED] += value * _IN_USE.get(gauge, 1)
            if gauge in (Gauge.ANONYMOUS, Gauge.FILE, Gauge.PRIVATE):
                resident[process][gauge] = value
        self.resident |= {process: sum(parts.values()) for process, parts in resident.items()}
        for key, readings in self._readings.items():
            if len(readings) > _MOST_READINGS:
                times = np.array(list(readings))
                spread = np.unique(np.searchsorted(times, np.linspace(times[0], times[-1], _MOST_READINGS // 2)[:-1]))
                self._readings[key] = {time: readings[time] for time in times[[*spread, -1]].tolist()}

    def forget(self, process: int) -> None:
        self.resident.pop(process, None)
        for key in [key for key in self._readings if key[0] == process]:
            del self._readings[key]

    def growth(self, process: int, device: int, span_ns: int) -> Growth | None:
        """Returns None if there are fewer than two readings."""
        readings = self._readings.get((process, device), {})
        if len(readings) < 2:
            return None
        times, columns = list(readings), zip(*readings.values(), strict=True)
        in_use, mapped = (_slope(times, list(values)) * span_ns for values in columns)
        return Growth(in_use, max(in_use, mapped))
