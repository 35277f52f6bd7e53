"""The numbers of each table of events, in batches. The first batch is empty, and gives the types."""

import dataclasses
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tracer.analysis.memory.gauges import readings
from tracer.analysis.memory.stack_sums import sample_period_ns
from tracer.analysis.replay.events import events
from tracer.analysis.replay.timeline import SharedOnce
from tracer.analysis.replay.view import Replay, View
from tracer.analysis.time.steps import STEP, find_loops
from tracer.model.schema import ALLOCATION, GAUGE, LAYOUTS, OBJECTS
from tracer.model.tables import Table, empty, join, where

Batch = dict[str, NDArray[Any]]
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


def _batch(rows: Table, **more: NDArray[Any]) -> Batch:
    batch = {name: np.ascontiguousarray(rows[name]) for name in rows.dtype.names or ()} | more
    return {name: column.view(np.int64) if column.dtype == np.uint64 else column for name, column in batch.items()}


def _allocations(view: View) -> Iterator[Batch]:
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
        yield _batch(rows, counted=counted, **found)


def _tensor_objects(view: View) -> Iterator[Table]:
    """As with allocations, those made in the range, each with its end even if that is after the range."""
    if view.definitions.recording.tensors:
        replay = Replay(View(view.trace, dataclasses.replace(view.selection, until_ns=None)), OBJECTS)
        yield from (step.ended for step in replay)
        yield replay.live()


def _tensors(view: View) -> Iterator[Batch]:
    for rows in _gathered(_tensor_objects(view), ALLOCATION):
        made = rows["alloc_ns"]
        yield _batch(where(rows, (made >= (view.selection.since_ns or 0)) & (made <= view.end_ns)))


def _steps(view: View) -> Iterator[Batch]:
    loops = [(loop.steps, loop.process, loop.device) for loop in find_loops(view)]
    for steps, process, device in [(empty(STEP), 0, 0), *loops]:
        count = len(steps)
        yield _batch(steps, step=np.arange(count), process=np.full(count, process), device=np.full(count, device))


def _samples(view: View) -> Iterator[Batch]:
    for rows in _gathered(view.rows("samples", "time_ns"), LAYOUTS["samples"]):
        yield _batch(rows, cpu_ns=np.full(len(rows), sample_period_ns(view)))


ROWS: dict[str, Callable[[View], Iterator[Batch]]] = {
    "allocations": _allocations,
    "ops": lambda view: map(_batch, _gathered(view.rows("ops", "end_ns"), LAYOUTS["ops"])),
    "tensors": _tensors,
    "steps": _steps,
    "samples": _samples,
    "gauges": lambda view: map(_batch, _gathered(readings(view), GAUGE)),
    "out_of_memory": lambda view: map(
        _batch, _gathered(view.rows("out_of_memory", "time_ns"), LAYOUTS["out_of_memory"])
    ),
}
