"""Finds where ops spent their time."""

from collections import Counter, defaultdict
from typing import NamedTuple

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
        self._tally.add([ops["stack"], ops["signature"] * self._by_shape], calls=1, **times)

    def result(self) -> list[OpTime]:
        """Returns each op, or each op and signature, by its own time."""
        definitions, found = self.view.definitions, defaultdict[tuple[str, Signature | None], Counter[str]](Counter)
        for (stack, signature), sums in self._tally.items():
            *outer, name = definitions.stacks[stack].ops or ("[unknown]",)
            # An op that calls itself spends that time once.
            found[name, definitions.signatures[signature]].update(sums | {"total_ns": 0} if name in outer else sums)
        return sorted((OpTime(*key, sums) for key, sums in found.items()), key=lambda op: -op.sums["self_ns"])
