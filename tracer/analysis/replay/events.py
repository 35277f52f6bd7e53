"""Lists every allocation with its final state, and every other event."""

from collections.abc import Iterator

import numpy as np

from tracer.analysis.replay.view import View
from tracer.model.lifetimes import copy_ends
from tracer.model.schema import ENDING
from tracer.model.tables import Chunk, Table, join, sorted_by, where

_OTHER_TABLES = ("ops", "out_of_memory", "samples")


def _late_endings(view: View) -> Table:
    """Finds the ends of the range's blocks that outlive their chunk. They are few, and they lie ahead."""
    last_id = max((int(chunk["allocations"]["id"].max(initial=0)) for chunk in view.chunks({"allocations"})), default=0)
    endings = (chunk["endings"] for chunk in view.trace.chunks(view.start_ns, frozenset({"endings"})))
    return sorted_by(join([where(rows, rows["id"] <= last_id) for rows in endings], ENDING), "id")


def events(view: View) -> Iterator[Chunk]:
    """Yields chunks of the selected events, in which each allocation has its end and its weight in totals."""
    endings = _late_endings(view)
    ids = np.ascontiguousarray(endings["id"])
    for chunk in view.chunks({"allocations", *_OTHER_TABLES}):
        born = view.select(chunk["allocations"])
        born = where(born, (born["alloc_ns"] >= (view.selection.since_ns or 0)) & (born["alloc_ns"] <= view.end_ns))
        copy_ends(born, endings, ids)
        born["weight"] = view.flow_weights(born)
        others = {name: view.select(view.within(chunk, name)) for name in _OTHER_TABLES}
        yield Chunk(chunk.start_ns, chunk.end_ns, {"allocations": born, **others})
