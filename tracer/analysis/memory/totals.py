"""The sums that `stat` shows."""

from collections import defaultdict
from dataclasses import dataclass, field

import numpy as np

from tracer.analysis.memory.peak import Level, Levels
from tracer.analysis.memory.usage import PARTS
from tracer.analysis.replay.estimates import Interval, Variances
from tracer.analysis.replay.grouping import Tally
from tracer.analysis.replay.timeline import SharedOnce, distinct_blocks
from tracer.analysis.replay.view import Replay, View
from tracer.model.codes import State
from tracer.model.schema import ALLOCATION
from tracer.model.tables import Table, estimated_bytes, join, where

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
    tensors: int = 0
    interval: Interval | None = None  # Of the allocated bytes, where they are an estimate.

    def overall(self, measure: str) -> int:
        return sum(sums[measure] for sums in self.by_device.values())


_COUNTS = ("allocations", "frees", "unknown", "live")


def find_totals(view: View) -> Totals:
    tally, levels, replay, once = Tally(*MEASURES), Levels(view), Replay(view), SharedOnce()
    left_at_exit, variances = [], Variances(view)

    def add_flow(rows: Table, count: str, size: str | None = None) -> None:
        weights = view.flow_weights(rows) if view.is_estimate else 1
        tally.add(
            [rows["device"]], **{count: np.round(PARTS * weights)} | ({size: rows["bytes"] * weights} if size else {})
        )

    def add_live(rows: Table) -> None:
        tally.add([rows["device"]], live=np.round(PARTS * rows["weight"]), live_bytes=estimated_bytes(rows))

    for step in replay:
        levels.add(step)
        made = view.counts_as_made(step)
        found = distinct_blocks(where(step.carried, step.carried["census"] != 0))
        tally.add([found["device"]], census_blocks=1, census_bytes=found["bytes"])
        made = where(made, once.is_first(made))
        ended = where(step.ended, once.is_first(step.ended) & (step.ended["census"] == 0))
        add_flow(made, "allocations", "allocated_bytes")
        variances.add([made["device"], made["process"]], made)
        add_flow(where(ended, ended["state"] == State.FREED), "frees", "freed_bytes")
        add_flow(where(ended, ended["state"] == State.UNKNOWN), "unknown")
        left = where(step.ended, step.ended["state"] == State.LIVE)
        left_at_exit.append(where(left, left["share"] != 0))
        add_live(where(left, left["share"] == 0))
    add_live(distinct_blocks(join([replay.live(), *left_at_exit], ALLOCATION)))
    totals = Totals(
        {
            device: sums | {name: round(sums[name] / PARTS) for name in _COUNTS}
            for (device,), sums in sorted(tally.items())
        },
        defaultdict(Level, levels.by_device),
        count_older_frees(view),
        sum(len(ops) for ops in view.rows("ops", "end_ns")) if view.definitions.recording.ops else 0,
        sum(map(len, view.rows("samples", "time_ns"))) if view.definitions.recording.cpu_hertz else 0,
    )
    totals.tensors = sum(map(len, view.rows("tensors", "alloc_ns"))) if view.definitions.recording.tensors else 0
    totals.interval = variances.overall(totals.overall("allocated_bytes")) if view.is_estimate else None
    return totals


def count_older_frees(view: View) -> int:
    return sum(len(frees) for frees in view.rows("older_frees", "time_ns"))
