"""Frees that found the ring full, put back among the events so that their blocks end."""

import numpy as np

from probes import layouts
from probes.layouts import EVENT, Event
from tracer.capture.bpf.syscall import Map
from tracer.model.tables import Table, empty, join, project, sorted_by


class LostFrees:
    def __init__(self, kernel_map: Map) -> None:
        self._map = kernel_map
        self._waiting = empty(EVENT)

    def collect(self) -> None:
        found = [(key, value) for key in list(self._map) if (value := self._map.take(key))]
        blocks = np.frombuffer(b"".join(key for key, _ in found), layouts.BLOCK)
        times = np.frombuffer(b"".join(value for _, value in found), layouts.LOST_FREE)
        # The first ends a block that was seen before the loss, and the last one that was seen during it.
        for column in ("first", "last"):
            events = project(blocks, EVENT)
            events["kind"], events["time"] = Event.LOST_FREE, times[column]
            self._waiting = join([self._waiting, events], EVENT)

    def merge_into(self, events: Table, horizon_ns: int) -> Table:
        """Those up to the horizon, each at its time. `events` are in the ring's order, which they keep."""
        due = self._waiting["time"] <= horizon_ns
        if not due.any():
            return events
        lost = sorted_by(self._waiting[due], "time")
        self._waiting = self._waiting[~due]
        return np.insert(events, np.searchsorted(np.maximum.accumulate(events["time"]), lost["time"]), lost)
