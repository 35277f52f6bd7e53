"""Finds the time for which each process was at work, which is what a leak is judged over."""

from dataclasses import dataclass

from tracer.analysis.leaks.trend import BINS
from tracer.analysis.replay.view import View
from tracer.model.definitions import Process

# A program frees everything on its way out, leaks too. That is taken to last this long at most.
_TEARDOWN_NS = 5_000_000_000


@dataclass(frozen=True)
class WorkingTime:
    start_ns: int
    end_ns: int

    @property
    def bin_ns(self) -> float:
        return (self.end_ns - self.start_ns + 1) / BINS


def has_ended(view: View, process: Process) -> bool:
    return process.end_ns is not None and process.end_ns <= view.end_ns


def working_times(view: View) -> dict[int, WorkingTime]:
    if len(parts := view.parts()) > 1:
        return {n: time for part in parts for n, time in working_times(part).items()}
    working = {}
    for number, process in view.processes.items():
        if process.first_allocation_ns is not None:
            start, end = max(view.start_ns, process.first_allocation_ns), view.end_ns
            if has_ended(view, process):
                end = min(end, max(process.last_allocation_ns or 0, (process.end_ns or 0) - _TEARDOWN_NS))
            if end > start:
                working[number] = WorkingTime(start, end)
    spans = {number: time.end_ns - time.start_ns for number, time in working.items()}
    longest = max(spans.values(), default=0)

    def matters(number: int) -> bool:
        """A worker that lasted an epoch and left has given everything back."""
        process = view.processes[number]
        # With no ending, it is only its recording that stopped before another.
        left = has_ended(view, process) and process.ending not in ("oom_kill", None)
        return not left or process.pid == view.definitions.recording.root_pid or 2 * spans[number] >= longest

    return {number: time for number, time in working.items() if matters(number)}
