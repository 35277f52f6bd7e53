"""Keeps the rule of chunks as they are cut and joined: a row has its end only if that is in the same chunk."""

from collections.abc import Iterable

import numpy as np

from tracer.model.live_set import LiveSet
from tracer.model.tables import ENDING, OPEN, Chunk, Integers, State, Table, project, where

# A table of things that begin, and the table of their ends.
BLOCKS, OBJECTS = ("allocations", "endings"), ("tensors", "tensor_endings")
LIFETIME_TABLES = frozenset({*BLOCKS, *OBJECTS})


def distinct_ids(rows: Table) -> Table:
    """The first row with each ID, in the order of IDs."""
    return rows.take(np.unique(rows["id"], return_index=True)[1])


def ended(ids: Integers, end_ns: int, state: State) -> Table:
    endings = np.zeros(len(ids), ENDING)
    endings["id"], endings["end_ns"], endings["state"] = ids, end_ns, state
    return endings


def reopen(born: Table, after_ns: int) -> Table:
    """Takes the ends that come after a time out of their rows, and returns them."""
    late = (born["end_ns"] > after_ns) & (born["end_ns"] != OPEN)
    endings = project(where(born, late), ENDING)
    born["end_ns"][late], born["state"][late] = OPEN, State.LIVE
    return endings


def settle(born: Table, endings: Table) -> Table:
    """Writes into `born` the endings that are its own, and returns the others."""
    unended = np.flatnonzero(born["end_ns"] == OPEN)
    _, rows, own = np.intersect1d(born["id"][unended], endings["id"], return_indices=True)
    for column in ("end_ns", "state"):
        born[column][unended[rows]] = endings[column][own]
    return np.delete(endings, own)


def survivors(chunks: Iterable[Chunk]) -> dict[str, Integers]:
    """The IDs that are live after the last chunk, by the name of their table."""
    live = {names: LiveSet(ENDING, "id") for names in (BLOCKS, OBJECTS)}
    for chunk in chunks:
        for (born, endings), rows in live.items():
            rows.remove(chunk[endings]["id"])
            rows.add(project(where(chunk[born], chunk[born]["end_ns"] == OPEN), ENDING))
    return {born: np.sort(rows.rows()["id"]) for (born, _), rows in live.items()}
