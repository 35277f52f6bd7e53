"""Yields the numbers of each table of events, in batches. The first batch is empty, and gives the types."""

import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tracer.analysis.memory.gauges import readings
from tracer.analysis.memory.stack_sums import sample_period_ns
from tracer.analysis.replay.events import events
from tracer.analysis.replay.scan import batches
from tracer.analysis.replay.sharing import SharedOnce
from tracer.analysis.replay.view import View
from tracer.analysis.time.steps import STEP, find_loops
from tracer.model.schema import ALLOCATION, GAUGE, LAYOUTS, OBJECTS
from tracer.model.tables import Table, empty, join, where

Columns = dict[str, NDArray[Any]]
# DuckDB writes whole row groups straight to its file, and smaller inserts to its log first.
_BATCH_ROWS = 4 * 122_880


def _gathered(parts: Iterable[Table], layout: np.dtype[np.void]) -> Iterator[Table]:
    yield empty(layout)
    waiting: list[Table] = []
    count = 0
    for part in parts:
        waiting.append(part)
        if (count := count + len(part)) >= _BATCH_ROWS:
            yield join(waiting, layout)
            waiting, count = [], 0
    yield join(waiting, layout)


def _columns(rows: Table, **more: NDArray[Any]) -> Columns:
    batch = {name: np.ascontiguousarray(rows[name]) for name in rows.dtype.names or ()} | more
    return {name: column.view(np.int64) if column.dtype == np.uint64 else column for name, column in batch.items()}


def _allocations(view: View) -> Iterator[Columns]:
    once, labels = SharedOnce(), view.labels
    for rows in _gathered((chunk["allocations"] for chunk in events(view)), ALLOCATION):
        counted = rows["census"] == 0
        counted[counted] = once.is_first(where(rows, counted))
        known = view.definitions.recording.tensors and len(rows)
        finders = {
            "tensor_id": labels.tensor_ids,
            "category": labels.categories,
            "name": labels.names,
            "module": labels.modules,
        }
        found = {name: find(rows) if known else np.zeros(len(rows), np.int64) for name, find in finders.items()}
        yield _columns(rows, counted=counted, **found)


def _segments(view: View) -> Iterator[Columns]:
    return map(_columns, _gathered((chunk["allocations"] for chunk in events(view.derive(backing=True))), ALLOCATION))


def _tensor_objects(view: View) -> Iterator[Table]:
    """Yields the objects made in the range, each with its end even if that is after the range."""
    if view.definitions.recording.tensors:
        for batch in batches(view.derive(until_ns=None), OBJECTS, OBJECTS):
            yield batch.unended if batch.is_last else batch.ended


def _tensors(view: View) -> Iterator[Columns]:
    for rows in _gathered(_tensor_objects(view), ALLOCATION):
        made = rows["alloc_ns"]
        yield _columns(where(rows, (made >= (view.selection.since_ns or 0)) & (made <= view.end_ns)))


def _steps(view: View) -> Iterator[Columns]:
    loops = [(loop.steps, loop.process, loop.device) for loop in find_loops(view)]
    for steps, process, device in [(empty(STEP), 0, 0), *loops]:
        count = len(steps)
        yield _columns(steps, step=np.arange(count), process=np.full(count, process), device=np.full(count, device))


def _samples(view: View) -> Iterator[Columns]:
    for rows in _gathered(view.rows("samples"), LAYOUTS["samples"]):
        yield _columns(rows, cpu_ns=np.full(len(rows), sample_period_ns(view)))


def _as_stored(name: str, view: View) -> Iterator[Columns]:
    return map(_columns, _gathered(view.rows(name), LAYOUTS[name]))


ROWS: dict[str, Callable[[View], Iterator[Columns]]] = {
    "allocations": _allocations,
    "ops": functools.partial(_as_stored, "ops"),
    "tensors": _tensors,
    "steps": _steps,
    "samples": _samples,
    "gauges": lambda view: map(_columns, _gathered(readings(view), GAUGE)),
    "out_of_memory": functools.partial(_as_stored, "out_of_memory"),
    "spans": functools.partial(_as_stored, "spans"),
    "segments": _segments,
    "cache_calls": functools.partial(_as_stored, "cache_calls"),
}
