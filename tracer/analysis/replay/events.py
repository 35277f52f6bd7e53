"""Every allocation with its final state, and every op, in the order of time."""

from collections.abc import Iterator

import numpy as np

from tracer.analysis.replay.view import View
from tracer.model.schema import ENDING, OPEN
from tracer.model.tables import Chunk, Table, join, sorted_by, where

_TIME_COLUMNS = {"ops": "end_ns", "out_of_memory": "time_ns", "samples": "time_ns"}


def _late_endings(view: View) -> Table:
    """Of the range's blocks, those that outlive their chunk. They are few, and their ends lie ahead."""
    last_id, found = 0, []
    for chunk in view.chunks(frozenset({"allocations"})):
        last_id = int(chunk["allocations"]["id"].max(initial=last_id))
    for chunk in view.trace.chunks(view.start_ns, frozenset({"endings"})):
        found.append(where(chunk["endings"], chunk["endings"]["id"] <= last_id))
    return sorted_by(join(found, ENDING), "id")


def events(view: View) -> Iterator[Chunk]:
    """Chunks of only the selected events, in which each allocation has its end, and its weight in totals."""
    endings = _late_endings(view)
    ids = np.ascontiguousarray(endings["id"])
    for chunk in view.chunks(frozenset({"allocations", *_TIME_COLUMNS})):
        born = view.select(chunk["allocations"])
        born = where(born, (born["alloc_ns"] >= (view.selection.since_ns or 0)) & (born["alloc_ns"] <= view.end_ns))
        if len(ids):
            still_open = np.flatnonzero(born["end_ns"] == OPEN)
            at = np.minimum(np.searchsorted(ids, born["id"][still_open]), len(ids) - 1)
            found = ids[at] == born["id"][still_open]
            for column in ("end_ns", "state"):
                born[column][still_open[found]] = endings[column][at[found]]
        born["weight"] = view.flow_weights(born)
        others = {name: view.select(view.within(chunk[name], column)) for name, column in _TIME_COLUMNS.items()}
        yield Chunk(chunk.start_ns, chunk.end_ns, {"allocations": born, **others})
