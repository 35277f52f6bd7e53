"""Bytes and time by stack, which is what a flame graph draws. The totals are those of `stat`."""

import enum
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from tracer.analysis.grouping import Tally
from tracer.analysis.timeline import SharedOnce, distinct_blocks
from tracer.analysis.view import Replay, View
from tracer.model.tables import ALLOCATION, Integers, Outcome, State, Table, estimated_bytes, join, where

# A count has this many parts, so that the fractions of sampled blocks add up in a Tally's integers.
_PARTS = 1 << 16


class Measure(enum.StrEnum):
    ALLOCATED = "allocated"
    LIVE = "live"
    CPU = "cpu"
    OPS = "ops"

    @property
    def is_time(self) -> bool:
        return self in (Measure.CPU, Measure.OPS)


# By stack, process and device: a count, and bytes or nanoseconds.
Sums = dict[tuple[int, ...], tuple[int, int]]


class _Summing:
    def __init__(self) -> None:
        self._tally = Tally("parts", "amount")

    def add(self, rows: Table, counts: NDArray[np.floating], amounts: Integers) -> None:
        devices = rows["device"] if rows.dtype == ALLOCATION else np.zeros(len(rows), np.int64)
        self._tally.add([rows["stack"], rows["process"], devices], parts=np.rint(counts * _PARTS), amount=amounts)

    def sums(self) -> Sums:
        return {key: (round(sums["parts"] / _PARTS), sums["amount"]) for key, sums in sorted(self._tally.items())}


def weighted_bytes(rows: Table, weights: NDArray[np.floating]) -> Integers:
    return rows["bytes"] if (weights == 1).all() else np.rint(rows["bytes"] * weights.astype(float)).astype(np.int64)


def memory_sums(view: View) -> tuple[Sums, Sums]:
    """What was allocated, and what was live at the end of the range or of its process."""
    allocated, live, replay, once = _Summing(), _Summing(), Replay(view), SharedOnce()
    shared_at_exit = []
    for step in replay:
        made = view.counts_as_made(step)
        made = where(made, once.is_first(made))
        weights = view.flow_weights(made)
        allocated.add(made, weights, weighted_bytes(made, weights))
        left = where(step.ended, step.ended["state"] == State.LIVE)
        shared_at_exit.append(where(left, left["share"] != 0))
        left = where(left, left["share"] == 0)
        live.add(left, left["weight"], estimated_bytes(left))
    left = distinct_blocks(join([replay.live(), *shared_at_exit], ALLOCATION))
    live.add(left, left["weight"], estimated_bytes(left))
    return allocated.sums(), live.sums()


def sample_period_ns(view: View) -> int:
    return 10**9 // max(1, view.definitions.recording.cpu_hertz)


def timed_rows(view: View, measure: Measure) -> Iterator[tuple[Table, Integers, Integers]]:
    """Clock samples or ops, with when each was taken or ended, and the nanoseconds that are its own."""
    if measure is Measure.CPU:
        for rows in view.rows("samples", "time_ns"):
            yield rows, rows["time_ns"], np.full(len(rows), sample_period_ns(view))
    else:
        for rows in view.rows("ops", "end_ns"):
            yield rows, rows["end_ns"], rows["self_ns"] * (rows["outcome"] != Outcome.UNKNOWN)


def time_sums(view: View, measure: Measure) -> Sums:
    summing = _Summing()
    for rows, _, own_ns in timed_rows(view, measure):
        summing.add(rows, np.ones(len(rows)), own_ns)
    return summing.sums()
