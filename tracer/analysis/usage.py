"""Who allocated how much and for how long, and where ops spent their time."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field

from tracer.analysis.grouping import Tally
from tracer.analysis.view import Replay, View
from tracer.model.devices import device_name
from tracer.model.tables import Outcome, State, Table

SORT_KEYS = ("site", "op", "node", "thread", "pid", "device")
_COLUMNS = ("stack", "process", "tid", "device")


@dataclass
class Usage:
    """One row of a report. `key` has a value for each of the sort keys."""

    key: dict[str, Hashable]
    sums: Counter[str] = field(default_factory=Counter)
    bytes_by_stack: Counter[int] = field(default_factory=Counter)

    @property
    def mean_lifetime_ns(self) -> int | None:
        return self.sums["lifetime_ns"] // self.sums["freed"] if self.sums["freed"] else None


def _tally(view: View) -> Tally:
    tally, replay = Tally("bytes", "count", "live_bytes", "freed", "lifetime_ns"), Replay(view)

    def add_outcomes(rows: Table) -> None:
        freed = rows["state"] == State.FREED
        tally.add(
            [rows[column] for column in _COLUMNS],
            bytes=rows["bytes"],
            count=1,
            live_bytes=rows["bytes"] * (rows["state"] == State.LIVE),
            freed=freed,
            lifetime_ns=(rows["end_ns"] - rows["alloc_ns"]) * freed,
        )

    for step in replay:
        add_outcomes(view.made_in_range(step.ended))
    add_outcomes(view.made_in_range(replay.live()))
    return tally


def find_usage(view: View, keys: Sequence[str]) -> list[Usage]:
    """Largest first."""
    definitions = view.definitions
    rows: dict[tuple[Hashable, ...], Usage] = {}
    for (stack, process, tid, device), sums in _tally(view).items():
        ops, pid = definitions.stacks[stack].ops, definitions.processes[process].pid
        values: dict[str, Hashable] = {
            "site": view.sites.frame(stack),
            "op": ops[0] if ops else None,
            "node": definitions.stacks[stack].node,
            "thread": (pid, tid, definitions.threads.get((process, tid))),
            "pid": pid,
            "device": device_name(device),
        }
        key = {name: values[name] for name in keys}
        usage = rows.setdefault(tuple(key.values()), Usage(key))
        usage.sums.update(sums)
        usage.bytes_by_stack[stack] += sums["bytes"]
    return sorted(rows.values(), key=lambda usage: -usage.sums["bytes"])


def find_op_times(view: View) -> list[tuple[str, Counter[str]]]:
    """`calls`, `self_ns` and `total_ns` for each op, by self time."""
    tally = Tally("calls", "self_ns", "total_ns")
    for ops in view.rows("ops", "end_ns"):
        timed = ops["outcome"] != Outcome.UNKNOWN
        total = (ops["end_ns"] - ops["start_ns"]) * timed
        tally.add([ops["stack"]], calls=1, self_ns=ops["self_ns"] * timed, total_ns=total)
    by_name: dict[str, Counter[str]] = defaultdict(Counter)
    for (stack,), sums in tally.items():
        *outer, name = view.definitions.stacks[stack].ops or ("[unknown]",)
        # An op that calls itself spends that time once.
        by_name[name].update(sums | {"total_ns": 0} if name in outer else sums)
    return sorted(by_name.items(), key=lambda item: -item[1]["self_ns"])
