"""Who allocated how much and for how long, and where ops spent their time."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field

import numpy as np

from tracer.analysis.memory.keys import Keys
from tracer.analysis.replay.estimates import Interval, Variances
from tracer.analysis.replay.grouping import Tally
from tracer.analysis.replay.timeline import SharedOnce
from tracer.analysis.replay.view import Replay, View
from tracer.model.codes import Outcome, State
from tracer.model.definitions import Signature
from tracer.model.tables import Table, estimated_bytes, where

# Counts are summed in these parts of one, as a sampled block stands for a fraction more than itself.
PARTS = 1024


@dataclass
class Usage:
    """One row of a report. `key` has a value for each of the sort keys."""

    key: dict[str, Hashable]
    sums: Counter[str] = field(default_factory=Counter)
    bytes_by_stack: Counter[int] = field(default_factory=Counter)
    interval: Interval | None = None  # Of its bytes, where they are an estimate.

    @property
    def count(self) -> int:
        return round(self.sums["parts"] / PARTS)

    @property
    def mean_lifetime_ns(self) -> int | None:
        return self.sums["lifetime_ns"] // self.sums["freed"] if self.sums["freed"] else None


def find_usage(view: View, names: Sequence[str]) -> list[Usage]:
    """Largest first. Shared memory counts once, unless processes are told apart."""
    keys, replay, variances = Keys(view, names), Replay(view), Variances(view)
    tally = Tally("bytes", "parts", "live_bytes", "freed", "lifetime_ns")
    once = None if {"pid", "thread", "role", "rank", "site"} & set(names) else SharedOnce()

    def add_outcomes(rows: Table) -> None:
        # What was there before has no line, but it has a category and a name.
        older = where(rows, rows["census"] != 0) if {"category", "module", "name"} & set(names) else rows[:0]
        tally.add(keys.columns(older), live_bytes=older["bytes"] * (older["state"] == State.LIVE))
        rows = view.made_in_range(rows)
        rows = where(rows, once.is_first(rows)) if once else rows
        freed, columns = rows["state"] == State.FREED, keys.columns(rows)
        weights = view.flow_weights(rows) if view.is_estimate else 1
        tally.add(
            columns,
            bytes=rows["bytes"] * weights,
            parts=np.round(PARTS * weights),
            live_bytes=estimated_bytes(rows) * (rows["state"] == State.LIVE),
            freed=freed,
            lifetime_ns=(rows["end_ns"] - rows["alloc_ns"]) * freed,
        )
        variances.add(columns, rows)

    for step in replay:
        add_outcomes(step.ended)
    add_outcomes(replay.live())

    rows: dict[tuple[Hashable, ...], Usage] = {}
    members = defaultdict(list)
    for numbers, sums in tally.items():
        key = keys.values(numbers)
        usage = rows.setdefault(tuple(key.values()), Usage(key))
        usage.sums.update(sums)
        usage.bytes_by_stack[numbers[0]] += sums["bytes"]
        members[tuple(key.values())].append(numbers)
    for values, usage in rows.items() if view.is_estimate else ():
        usage.interval = variances.interval(members[values], usage.sums["bytes"])
    listed = [usage for usage in rows.values() if usage.sums["parts"] or usage.sums["live_bytes"]]
    return sorted(listed, key=lambda usage: (-usage.sums["bytes"], -usage.sums["live_bytes"]))


def find_op_times(view: View, by_shape: bool = False) -> list[tuple[str, Signature | None, Counter[str]]]:
    """`calls`, `self_ns` and `total_ns` for each op, or each op and signature, by self time."""
    tally = Tally("calls", "self_ns", "total_ns")
    for ops in view.rows("ops", "end_ns"):
        timed = ops["outcome"] != Outcome.UNKNOWN
        total = (ops["end_ns"] - ops["start_ns"]) * timed
        tally.add([ops["stack"], ops["signature"] * by_shape], calls=1, self_ns=ops["self_ns"] * timed, total_ns=total)
    found: dict[tuple[str, Signature | None], Counter[str]] = defaultdict(Counter)
    for (stack, signature), sums in tally.items():
        *outer, name = view.definitions.stacks[stack].ops or ("[unknown]",)
        # An op that calls itself spends that time once.
        found[name, view.definitions.signatures[signature]].update(sums | {"total_ns": 0} if name in outer else sums)
    return sorted(((*key, sums) for key, sums in found.items()), key=lambda item: -item[2]["self_ns"])
