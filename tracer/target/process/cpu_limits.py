"""Reads how much processor time a process may have: its affinity, and the quota of its cgroup."""

import os
from collections.abc import Iterable, Iterator
from pathlib import PurePosixPath
from typing import NamedTuple

from tracer.failures import survived
from tracer.target.process.access import kernel_setting
from tracer.target.process.live import LiveProcess


class Quota(NamedTuple):
    cores: float
    periods: int
    throttled_periods: int


def cores_of(threads: Iterable[int]) -> int:
    """Counts the cores that any of the threads may use. OMP_PROC_BIND pins each to one of its own."""
    cores: set[int] = set()
    for tid in threads:
        with survived("read a thread's affinity", OSError):
            cores |= os.sched_getaffinity(tid)
    return len(cores)


def _folders(process: LiveProcess) -> Iterator[str]:
    """Yields the folder of its cgroup and those of the cgroups above, in each hierarchy that may limit processors."""
    paths = {names: path for _, names, path in (line.split(":", 2) for line in process.text("cgroup").splitlines())}
    for mount in kernel_setting("/proc/self/mountinfo").split("\n"):
        (_, _, _, root, place, *_), (kind, *_, options) = (part.split(" ") for part in mount.split(" - ", 1))
        for names, path in paths.items():
            is_first_version = kind == "cgroup" and "cpu" in options.split(",") and "cpu" in names.split(",")
            if (is_first_version or (kind == "cgroup2" and not names)) and PurePosixPath(path).is_relative_to(root):
                inner = PurePosixPath(path).relative_to(root)
                yield from (f"{place}/{each}" for each in (inner, *inner.parents))


def _quota_in(folder: str) -> Quota | None:
    first_version = [kernel_setting(f"{folder}/cpu.cfs_{name}_us") for name in ("quota", "period")]
    limit, period = kernel_setting(f"{folder}/cpu.max").split() or first_version
    if not limit.isdigit():
        return None
    counts = dict(line.split() for line in kernel_setting(f"{folder}/cpu.stat").split("\n"))
    return Quota(int(limit) / int(period), int(counts["nr_periods"]), int(counts["nr_throttled"]))


def quota_of(process: LiveProcess) -> Quota | None:
    """Returns the tightest limit above it, with that cgroup's counts since it was made."""
    with survived("read a cgroup's quota", ValueError, KeyError, ZeroDivisionError):
        return min(filter(None, map(_quota_in, _folders(process))), default=None)
    return None
