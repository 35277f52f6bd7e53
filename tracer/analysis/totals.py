"""The sums that `stat` shows."""

from collections import defaultdict
from dataclasses import dataclass, field

from tracer.analysis.grouping import Tally
from tracer.analysis.peak import Level, Levels
from tracer.analysis.timeline import SharedOnce, distinct_blocks
from tracer.analysis.view import Replay, View
from tracer.model.tables import ALLOCATION, State, join, where

MEASURES = (
    "allocations",
    "allocated_bytes",
    "frees",
    "freed_bytes",
    "unknown",
    "live",
    "live_bytes",
    "census_blocks",
    "census_bytes",
)


@dataclass
class Totals:
    by_device: dict[int, dict[str, int]] = field(default_factory=dict)
    levels: dict[int, Level] = field(default_factory=dict)
    older_frees: int = 0
    ops: int = 0
    samples: int = 0

    def overall(self, measure: str) -> int:
        return sum(sums[measure] for sums in self.by_device.values())


def find_totals(view: View) -> Totals:
    tally, levels, replay, once = Tally(*MEASURES), Levels(view), Replay(view), SharedOnce()
    left_at_exit = []
    for step in replay:
        levels.add(step)
        made = view.counts_as_made(step)
        found = distinct_blocks(where(step.carried, step.carried["census"] != 0))
        tally.add([found["device"]], census_blocks=1, census_bytes=found["bytes"])
        made = where(made, once.is_first(made))
        ended = where(step.ended, once.is_first(step.ended) & (step.ended["census"] == 0))
        tally.add([made["device"]], allocations=1, allocated_bytes=made["bytes"])
        freed, unknown = ended["state"] == State.FREED, ended["state"] == State.UNKNOWN
        tally.add([ended["device"]], frees=freed, freed_bytes=ended["bytes"] * freed, unknown=unknown)
        left = where(step.ended, step.ended["state"] == State.LIVE)
        left_at_exit.append(where(left, left["share"] != 0))
        left = where(left, left["share"] == 0)
        tally.add([left["device"]], live=1, live_bytes=left["bytes"])
    live = distinct_blocks(join([replay.live(), *left_at_exit], ALLOCATION))
    tally.add([live["device"]], live=1, live_bytes=live["bytes"])
    return Totals(
        {device: sums for (device,), sums in sorted(tally.items())},
        defaultdict(Level, levels.by_device),
        count_older_frees(view),
        sum(len(ops) for ops in view.rows("ops", "end_ns")) if view.definitions.recording.ops else 0,
        sum(map(len, view.rows("samples", "time_ns"))) if view.definitions.recording.cpu_hertz else 0,
    )


def count_older_frees(view: View) -> int:
    return sum(len(frees) for frees in view.rows("older_frees", "time_ns"))
