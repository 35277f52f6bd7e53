"""Finds refused allocations, and what was live when a process died or was refused."""

import signal
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from tracer.analysis.leaks.gathering import EstimatedLiveAt
from tracer.analysis.memory.peak import Share, shares
from tracer.analysis.replay.batch import Batch
from tracer.analysis.replay.scan import Analysis, LiveAt, scan
from tracer.analysis.replay.view import View
from tracer.model.definitions import Process
from tracer.model.schema import LAYOUTS
from tracer.model.tables import Table, empty, join, where

_MOST_POST_MORTEMS, _MOST_FAILURES = 3, 100
# A parent ends its workers with these, and that is no death.
_ROUTINE_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGPIPE)


@dataclass
class PostMortem:
    process: Process
    time_ns: int
    refused_device: int | None  # None for a death.
    live: list[Share]  # By site and device.


@dataclass
class Overview:
    failures: Table  # The first refused allocations.
    failure_count: int
    post_mortems: list[PostMortem]


class Incident(NamedTuple):
    process: int
    time_ns: int
    refused_device: int | None = None

    def analysis(self, view: View) -> LiveAt:
        if view.has_gaps_in(self.process):
            return EstimatedLiveAt(view, self.time_ns, self.process)
        return LiveAt(view, self.time_ns)


def _has_died(process: Process, root_pid: int) -> bool:
    if process.ending == "exit":
        return bool(process.status) and (process.pid == root_pid or process.role in ("main", "rank"))
    is_routine = process.status in _ROUTINE_SIGNALS and process.role not in ("main", "rank")
    return process.ending == "oom_kill" or (process.ending == "signal" and not is_routine)


class Failures(Analysis):
    tables = ("out_of_memory",)

    def __init__(self, view: View) -> None:
        super().__init__(view)
        self._first = self._latest = empty(LAYOUTS["out_of_memory"])
        self._count = 0

    def add(self, batch: Batch) -> None:
        if len(rows := batch.rows("out_of_memory")):
            self._first = join([self._first, rows], rows.dtype)[:_MOST_FAILURES]
            self._latest = join([self._latest, rows], rows.dtype)[-_MOST_FAILURES:]
            self._count += len(rows)

    def incidents(self) -> list[Incident]:
        """Chooses the incidents that get a post-mortem, the worst first."""
        view, root_pid, found = self.view, self.view.definitions.recording.root_pid, []
        ends = {n: each.end_ns or 0 for n, each in view.processes.items() if _has_died(each, root_pid)}
        for number in sorted(ends, key=lambda number: (view.processes[number].ending != "oom_kill", ends[number])):
            process = view.processes[number]
            if not view.start_ns < ends[number] <= view.end_ns:
                continue
            # A program that exits frees everything first.
            if process.ending != "exit":
                found.append(Incident(number, ends[number] - 1))
            elif number not in self._latest["process"] and (process.last_allocation_ns or 0) >= view.start_ns:
                found.append(Incident(number, process.last_allocation_ns or 0))
        # A process's first refusal may be a search for a batch size. The last is the one that it stopped at.
        found += {row[0]: Incident(*row) for row in self._latest[["process", "time_ns", "device"]].tolist()}.values()
        return found[:_MOST_POST_MORTEMS] if view.definitions.recording.memory else []

    def overview(self, examined: Mapping[Incident, LiveAt]) -> Overview:
        found = []
        for (number, time_ns, device), analysis in examined.items():
            live = analysis.live()
            live = where(live, (live["process"] == number) & ((live["device"] == device) | (device is None)))
            by_site = shares(self.view, live, ("site", "device"))
            found.append(PostMortem(self.view.processes[number], time_ns, device, by_site))
        return Overview(self._first, self._count, found)


def find_overview(view: View) -> Overview:
    scan(view, failures := Failures(view))
    examined: dict[Incident, LiveAt] = {}
    for incident in failures.incidents():
        if view.has_gaps_in(incident.process):
            scan(view, examined.setdefault(incident, incident.analysis(view)))
        else:
            examined[incident] = LiveAt.seek(view, incident.time_ns)
    return failures.overview(examined)
