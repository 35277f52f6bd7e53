"""Finds where ops spent their time."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from tracer.analysis.memory.keys import Owner, owner_of
from tracer.analysis.replay.batch import Batch
from tracer.analysis.replay.grouping import Tally
from tracer.analysis.replay.scan import Analysis
from tracer.analysis.replay.view import View
from tracer.model.codes import Outcome
from tracer.model.definitions import Signature


class OpTime(NamedTuple):
    name: str
    signature: Signature | None
    sums: Counter[str]  # `calls`, `self_ns` and `total_ns`.


class OpTimes(Analysis):
    tables = ("ops",)

    def __init__(self, view: View, by_shape: bool = False) -> None:
        super().__init__(view)
        self._by_shape, self._tally = by_shape, Tally("calls", "self_ns", "total_ns")

    def add(self, batch: Batch) -> None:
        ops = batch.rows("ops")
        timed = ops["outcome"] != Outcome.UNKNOWN
        times = {"self_ns": ops["self_ns"] * timed, "total_ns": (ops["end_ns"] - ops["start_ns"]) * timed}
        self._tally.add([ops["stack"], ops["signature"] * self._by_shape, ops["process"], ops["tid"]], calls=1, **times)

    def result(self) -> list[OpTime]:
        """Returns each op, or each op and signature, by its own time."""
        return [op for _, op in self.by_owner(())]

    def by_owner(self, keys: Sequence[str]) -> list[tuple[Owner, OpTime]]:
        definitions = self.view.definitions
        found: dict[tuple[Owner, str, Signature | None], Counter[str]] = defaultdict(Counter)
        for (stack, signature, process, tid), sums in self._tally.items():
            *outer, name = definitions.stacks[stack].ops or ("[unknown]",)
            key = owner_of(self.view, keys, process, tid), name, definitions.signatures[signature]
            # An op that calls itself spends that time once.
            found[key].update(sums | {"total_ns": 0} if name in outer else sums)
        rows = [(owner, OpTime(name, signature, sums)) for (owner, name, signature), sums in found.items()]
        return sorted(rows, key=lambda row: -row[1].sums["self_ns"])
