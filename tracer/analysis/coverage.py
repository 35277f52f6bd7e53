"""Under a budget: how much of each process's work the probes saw, and what they cost it."""

from dataclasses import dataclass

import numpy as np

from tracer.model.definitions import Process
from tracer.model.tables import Table, where


@dataclass(frozen=True)
class Coverage:
    windows: Table
    start_ns: int
    end_ns: int

    @property
    def attached_ns(self) -> int:
        return int((self.windows["end_ns"] - self.windows["start_ns"]).sum())

    @property
    def cost_ns(self) -> int:
        return int(self.windows["cost_ns"].sum())

    @property
    def overhead(self) -> float:
        return self.cost_ns / max(1, self.end_ns - self.start_ns - self.cost_ns)

    @property
    def has_gaps(self) -> bool:
        return self.attached_ns < 0.999 * (self.end_ns - self.start_ns)

    @property
    def share(self) -> float:
        """Of the work, and not of the time: a process does less while it pays for the probes."""
        if not self.has_gaps:
            return 1.0
        seen = max(self.attached_ns - int(self.windows["hit_ns"].sum()), self.attached_ns / 20, 1)
        return min(1.0, seen / max(1, self.end_ns - self.start_ns - self.cost_ns))


def coverage_of(windows: Table, number: int, process: Process, start_ns: int, end_ns: int) -> Coverage:
    """Stretches that the range cuts count in part, and those that touch are one window."""
    start_ns, end_ns = max(start_ns, process.attached_ns), min(end_ns, process.end_ns or end_ns)
    own = where(windows, (windows["process"] == number) & (windows["end_ns"] >= start_ns)).copy()
    own = where(own, own["start_ns"] <= end_ns)
    whole = own["end_ns"] - own["start_ns"]
    own["start_ns"], own["end_ns"] = np.maximum(own["start_ns"], start_ns), np.minimum(own["end_ns"], end_ns)
    starts = np.flatnonzero(own["start_ns"] != np.roll(own["end_ns"], 1)) if len(own) > 1 else np.arange(len(own))
    merged, part = own.take(starts), (own["end_ns"] - own["start_ns"] + 1) / (whole + 1)
    if len(starts):
        merged["end_ns"] = np.maximum.reduceat(own["end_ns"], starts)
        for column in ("cost_ns", "hit_ns", "hits"):
            merged[column] = np.add.reduceat(own[column] * part, starts)
    return Coverage(merged, start_ns, max(start_ns, end_ns))
