"""Tracks the block that each tensor of one process last viewed, and the links where it went on to another."""

import numpy as np

from tracer.capture.sources.tensors.events import TensorEvent
from tracer.model.live_set import LiveSet
from tracer.model.schema import LINK
from tracer.model.tables import Table, empty, join, sorted_by, where

# `generation` is the number of events that had been lost. A tensor is known to be the same only within one.
VIEW = np.dtype([("address", "u8"), ("block", "i8"), ("generation", "u4"), ("kind", "u1")], align=True)


class ViewTracker:
    def __init__(self) -> None:
        self._last = LiveSet(VIEW, "address")

    def addresses(self) -> list[int]:
        return self._last.rows()["address"].tolist()

    def follow(self, views: Table) -> Table:
        """`views` are in the order of time, with a block of 0 where there was none."""
        if not len(views):
            return empty(LINK)
        _, earlier = self._last.remove(np.unique(views["address"]))
        rows = sorted_by(join([earlier, views], VIEW), "address")
        new_address = np.concatenate(([True], rows["address"][1:] != rows["address"][:-1]))
        follows_an_end = np.roll(rows["kind"] == TensorEvent.DESTROY, 1)
        new_tensor = new_address | (rows["kind"] == TensorEvent.CREATE) | follows_an_end
        tensor = np.cumsum(new_tensor | (rows["generation"] != np.roll(rows["generation"], 1)))

        viewed = np.flatnonzero(rows["block"])
        blocks, viewers = rows["block"][viewed], tensor[viewed]
        moves = np.flatnonzero((viewers[1:] == viewers[:-1]) & (blocks[1:] != blocks[:-1]))
        links = np.zeros(len(moves), LINK)
        links["block"], links["successor"] = blocks[moves], blocks[moves + 1]

        last_block = np.zeros(tensor[-1] + 1, np.int64)
        last_block[viewers] = blocks
        last = np.flatnonzero(np.roll(new_address, -1))
        alive = rows.take(last)
        alive["block"] = last_block[tensor[last]]
        self._last.add(where(alive, alive["kind"] != TensorEvent.DESTROY))
        return links
