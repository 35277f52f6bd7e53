"""Counts what the kernel could not send, and tells when that leaves lifetimes in doubt."""

import time

from probes.layouts import Counter
from tracer.capture.blocks.lost_frees import LostFrees
from tracer.capture.bpf.programs import Programs
from tracer.model.definitions import Recording


class Losses:
    def __init__(self, programs: Programs, recording: Recording) -> None:
        self._programs = programs
        self._recording = recording
        self._counters = programs.counters()
        # For each kind of loss that leaves lifetimes in doubt, a time by which it had happened.
        self._doubts: dict[Counter, int] = {}
        self.frees = LostFrees(programs.maps["lost_frees"])

    def count(self, name: str, count: int = 1) -> None:
        self._recording.losses[name] = self._recording.losses.get(name, 0) + count

    def read(self, end_ns: int | None) -> None:
        """At the end of a recording, every doubt is due by then."""
        counters = self._programs.counters()
        changed = {
            counter: value - self._counters[counter]
            for counter, value in counters.items()
            if value != self._counters[counter]
        }
        self._counters = counters
        for counter, change in changed.items():
            self.count(counter.name.lower(), change)
        if Counter.FREES in changed:
            self.frees.collect()
        self._doubts |= dict.fromkeys(changed.keys() & {Counter.UNPLACED_FREES, Counter.TENSORS}, time.monotonic_ns())
        if end_ns:
            self._doubts = dict.fromkeys(self._doubts, end_ns)

    def is_in_doubt(self, counter: Counter, horizon: int, ending: bool) -> bool:
        """Once all events up to the loss have been read, or sooner if a process is about to end."""
        if counter in self._doubts and self._doubts[counter] <= horizon:
            return bool(self._doubts.pop(counter))
        return ending and counter in self._doubts
