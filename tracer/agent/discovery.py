"""Finds the PyTorch processes that the rules ask for. It reads the memory map of no other process."""

import fnmatch
import os
import time

from tracer.agent.settings import Rule, Settings
from tracer.capture.session import Session, Sink
from tracer.failures import survived
from tracer.target.process.live import LiveProcess


def _text(pid: int, name: str) -> str:
    with open(f"/proc/{pid}/{name}", "rb") as file:
        return os.fsdecode(file.read(1 << 16))


def _is_in_cgroup(pid: int, pattern: str) -> bool:
    """Tells whether a process is in the cgroup or in one below it, in any hierarchy."""
    paths = [line.split(":", 2)[2] for line in _text(pid, "cgroup").splitlines()]
    return any(fnmatch.fnmatchcase(f"{path.rstrip('/')}/", f"{pattern.rstrip('/')}/*") for path in paths)


def _uid(pid: int) -> int:
    return int(_text(pid, "status").partition("\nUid:")[2].split()[0])


def _matches(pid: int, rule: Rule) -> bool:
    return (
        (rule.cgroup is None or _is_in_cgroup(pid, rule.cgroup))
        and (rule.uid is None or _uid(pid) == rule.uid)
        and (rule.command is None or bool(rule.command.search(_text(pid, "cmdline").replace("\0", " ").strip())))
    )


class Discovery(Sink):
    def __init__(self, session: Session, settings: Settings) -> None:
        self._session, self._rules, self._period = session, settings.rules, settings.scan_seconds
        self._due = 0.0
        # The size of each matching process when it last had no torch. Loading a library changes it.
        self._sizes: dict[int, str] = {}

    def update(self) -> None:
        if time.monotonic() < self._due:
            return
        self._due, followed = time.monotonic() + self._period, self._session.tree.processes
        sizes, found = {}, []
        for pid in (int(name) for name in os.listdir("/proc") if name.isdigit()):
            with survived("match a process against the rules", OSError, IndexError):
                if pid != os.getpid() and pid not in followed and any(_matches(pid, rule) for rule in self._rules):
                    sizes[pid] = _text(pid, "statm").partition(" ")[0]
                    if sizes[pid] not in ("0", self._sizes.get(pid)):
                        found.append(LiveProcess(pid))
        self._sizes = sizes
        # Parents come first, so that a child is followed as its parent's.
        for process in sorted(found, key=lambda process: (process.start_seconds, process.pid)):
            if process.pid not in followed and process.mappings("/libc10.so"):
                del self._sizes[process.pid]
                self._session.capture.say(f"following process {process.pid}: {process.command[:200]}")
                self._session.follow(process)
            else:
                process.close()
