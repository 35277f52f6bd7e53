"""Bytes and time by stack, which is what a flame graph draws. The totals are those of `stat`."""

import enum
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tracer.analysis.memory.usage import PARTS
from tracer.analysis.replay.grouping import Key, Tally
from tracer.analysis.replay.timeline import SharedOnce, distinct_blocks
from tracer.analysis.replay.view import Replay, View
from tracer.model.codes import Outcome, State
from tracer.model.schema import ALLOCATION
from tracer.model.tables import Integers, Table, estimated_bytes, join, where


class Measure(enum.StrEnum):
    ALLOCATED = "allocated"
    LIVE = "live"  # At the end of the range, or of the block's process.
    CPU = "cpu"
    OPS = "ops"

    @property
    def is_time(self) -> bool:
        return self in (Measure.CPU, Measure.OPS)


class Weighed(NamedTuple):
    """Allocations, clock samples or ops, with what each adds to a measure."""

    rows: Table
    time_ns: Integers
    counts: NDArray[np.floating]
    amounts: Integers  # Bytes or nanoseconds.


def sample_period_ns(view: View) -> int:
    return 10**9 // max(1, view.definitions.recording.cpu_hertz)


def as_allocated(view: View, made: Table) -> Weighed:
    weights, sizes = view.flow_weights(made), made["bytes"]
    amounts = sizes if (weights == 1).all() else np.minimum(sizes * weights, 1 << 56).astype(np.int64)
    return Weighed(made, made["alloc_ns"], weights, amounts)


def _allocated(view: View) -> Iterator[Weighed]:
    once = SharedOnce()
    for step in Replay(view):
        made = view.counts_as_made(step)
        yield as_allocated(view, where(made, once.is_first(made)))


def _live(view: View) -> Iterator[Table]:
    replay, shared_at_exit = Replay(view), []
    for step in replay:
        left = where(step.ended, step.ended["state"] == State.LIVE)
        shared_at_exit.append(where(left, left["share"] != 0))
        yield where(left, left["share"] == 0)
    yield distinct_blocks(join([replay.live(), *shared_at_exit], ALLOCATION))


def weighed(view: View, measure: Measure) -> Iterator[Weighed]:
    if measure is Measure.ALLOCATED:
        yield from _allocated(view)
    elif measure is Measure.LIVE:
        yield from (Weighed(rows, rows["alloc_ns"], rows["weight"], estimated_bytes(rows)) for rows in _live(view))
    elif measure is Measure.CPU:
        for rows in view.rows("samples", "time_ns"):
            yield Weighed(rows, rows["time_ns"], np.ones(len(rows)), np.full(len(rows), sample_period_ns(view)))
    else:
        for rows in view.rows("ops", "end_ns"):
            own_ns = rows["self_ns"] * (rows["outcome"] != Outcome.UNKNOWN)
            yield Weighed(rows, rows["end_ns"], np.ones(len(rows)), own_ns)


def stack_sums(view: View, measure: Measure) -> dict[Key, tuple[int, int]]:
    """By stack, process and, for memory, device: a count and an amount."""
    tally, columns = Tally("parts", "amount"), ("stack", "process", *(() if measure.is_time else ("device",)))
    for rows, _, counts, amounts in weighed(view, measure):
        tally.add([rows[column] for column in columns], parts=np.rint(counts * PARTS), amount=amounts)
    return {key: (round(sums["parts"] / PARTS), sums["amount"]) for key, sums in sorted(tally.items())}
