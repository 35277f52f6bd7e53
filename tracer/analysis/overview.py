"""What was live when a process died, or when its allocator refused it."""

import signal
from collections.abc import Iterator
from dataclasses import dataclass

from tracer.analysis.leaks.windowed import ledger_until
from tracer.analysis.memory.peak import Share, live_at, shares
from tracer.analysis.replay.view import View
from tracer.model.definitions import Process
from tracer.model.tables import Table, where

_MOST = 3
# A parent ends its workers with these, and that is no death.
_ROUTINE_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGPIPE)


@dataclass
class PostMortem:
    process: Process
    time_ns: int
    refused_device: int | None  # None for a death.
    live: list[Share]  # By site and device.


def has_died(process: Process, root_pid: int) -> bool:
    if process.ending == "exit":
        return bool(process.status) and (process.pid == root_pid or process.role in ("main", "rank"))
    is_routine = process.status in _ROUTINE_SIGNALS and process.role not in ("main", "rank")
    return process.ending == "oom_kill" or (process.ending == "signal" and not is_routine)


def _moments(view: View, failures: Table) -> Iterator[tuple[int, int, int | None]]:
    """The worst first."""
    dead = {
        number: process
        for number, process in view.processes.items()
        if view.start_ns < (process.end_ns or 0) <= view.end_ns
        and has_died(process, view.definitions.recording.root_pid)
    }
    for number in sorted(dead, key=lambda number: (dead[number].ending != "oom_kill", dead[number].end_ns)):
        process = dead[number]
        # A program that exits frees everything first.
        if process.ending != "exit":
            yield number, (process.end_ns or 0) - 1, None
        elif number not in failures["process"] and (process.last_allocation_ns or 0) >= view.start_ns:
            yield number, process.last_allocation_ns or 0, None
    # A process's first refusal may be a search for a batch size. The last is the one that it stopped at.
    for row in {int(row["process"]): row for row in failures}.values():
        yield int(row["process"]), int(row["time_ns"]), int(row["device"])


def find_post_mortems(view: View, failures: Table) -> list[PostMortem]:
    found = []
    for number, time_ns, device in list(_moments(view, failures))[:_MOST] if view.definitions.recording.memory else ():
        has_gaps = number in view.coverage and view.coverage[number].has_gaps
        live = ledger_until(view, time_ns).estimate(view.sites.of_stack) if has_gaps else live_at(view, time_ns)
        live = where(live, (live["process"] == number) & ((live["device"] == device) | (device is None)))
        found.append(
            PostMortem(view.definitions.processes[number], time_ns, device, shares(view, live, ("site", "device")))
        )
    return found
