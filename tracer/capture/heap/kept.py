"""Writes the rows of memory that has lasted. Each begins when that is known, and counts no block that is inside it."""

import math
from collections import Counter
from dataclasses import dataclass, replace

import numpy as np

from tracer.capture.blocks.lifetimes import Lifetimes
from tracer.capture.stacks.catalog import Catalog
from tracer.model.codes import IN_USE_GAUGES, Domain, State, Trait
from tracer.model.live_set import LiveSet
from tracer.model.schema import ALLOCATION, ENDING, LAYOUTS, OPEN
from tracer.model.tables import Chunk, Table, estimated_bytes, project

_MOST_BYTES, _MOST_WEIGHT = 1 << 50, 1 << 30
_MARGIN = 1.1  # Readings lag, and with no margin the limit would only ever lower an estimate that is right.


@dataclass(eq=False)
class Piece:
    domain: Domain
    stack: int
    tid: int
    address: int
    bytes: int = 0
    type: str | None = None
    weight: float = 1.0
    traits: Trait = Trait.KEPT
    is_guess: bool = False
    scans_ns: tuple[int, int] | None = None  # Python's objects were gained between these two scans.
    id: int = 0  # It has one from when it is written.


class Kept:
    """Holds the live pieces of one process."""

    def __init__(self, process: int, blocks: Lifetimes, catalog: Catalog) -> None:
        self._process, self._blocks, self._catalog = process, blocks, catalog
        self._live = LiveSet(ALLOCATION, "id")
        self._begun: dict[Piece, None] = {}
        self._ended: list[int] = []
        self._lowest, self._rise = math.inf, 0.0  # Of the memory that the process has in use.

    def __len__(self) -> int:
        return len(self._live)

    def begin(self, piece: Piece) -> Piece:
        self._begun[piece] = None
        return piece

    def end(self, piece: Piece) -> None:
        """Takes a piece that has not begun, too."""
        self._begun.pop(piece, None)
        if piece.id:
            self._ended.append(piece.id)

    def rows(self) -> Table:
        return self._live.rows()

    def note_readings(self, gauges: Table) -> None:
        levels = Counter[int]()
        for time_ns, gauge, value in gauges[["read_ns", "gauge", "value"]].tolist():
            if gauge in IN_USE_GAUGES:
                levels[time_ns] += value * IN_USE_GAUGES[gauge]
        for level in levels.values():
            self._lowest = min(self._lowest, level)
            self._rise = max(self._rise, level - self._lowest)

    def _hold_to_the_readings(self, rows: Table) -> None:
        """A rare, large block that falls into a window would stand for more than the whole process has gained."""
        sizes, is_sampled = estimated_bytes(rows), rows["weight"] > 1
        room = _MARGIN * self._rise - estimated_bytes(self._live.rows()).sum() - sizes[~is_sampled].sum()
        if sizes[is_sampled].sum() > max(0, room):
            rows["weight"] = np.maximum(1, rows["weight"] * room / sizes[is_sampled].sum())

    def write(self, chunk: Chunk) -> None:
        ended = self._live.remove(np.unique(np.array(self._ended, np.int64)))[1]
        chunk.add("endings", project(ended, ENDING, end_ns=chunk.end_ns, state=State.FREED))
        pieces, self._begun, self._ended = list(self._begun), {}, []
        rows = np.zeros(len(pieces), ALLOCATION)
        rows["id"] = self._blocks.new_ids(len(rows))
        for piece, number in zip(pieces, rows["id"].tolist(), strict=True):
            piece.id = number
        for name in ("domain", "tid", "address", "traits"):
            rows[name] = [getattr(each, name) for each in pieces]
        rows["bytes"] = [min(each.bytes, _MOST_BYTES) for each in pieces]
        rows["weight"] = np.clip([each.weight for each in pieces], 1, _MOST_WEIGHT)
        rows["stack"] = [self._catalog.in_domain(each.stack, each.domain, each.type, each.is_guess) for each in pieces]
        rows["process"], rows["alloc_ns"], rows["end_ns"] = self._process, chunk.end_ns, OPEN
        if (rows["weight"] > 1).any():
            self._hold_to_the_readings(rows)
        self._live.add(rows)
        chunk.add("allocations", rows)
        gains = [(each.scans_ns[1], each.scans_ns[0], each.id, self._process) for each in pieces if each.scans_ns]
        chunk.add("gains", np.array(gains, LAYOUTS["gains"]))


class Level:
    """Writes an amount that rises and falls as pieces. The newest go first."""

    def __init__(self, kept: Kept) -> None:
        self._kept = kept
        self._pieces: list[Piece] = []
        self.bytes = 0

    def lower(self, size: int) -> None:
        while self.bytes > max(0, size):
            self._kept.end(piece := self._pieces.pop())
            self.bytes -= piece.bytes

    def set(self, size: int, like: Piece) -> None:
        self.lower(size)
        if size > self.bytes:
            self._pieces.append(self._kept.begin(replace(like, bytes=size - self.bytes, id=0)))
            self.bytes = size
