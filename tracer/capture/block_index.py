"""Which block was at an address at a time, for many addresses at once."""

import numpy as np
from numpy.typing import NDArray

from tracer.model.tables import Integers, Source, Table

_PAGE_MASK = ~np.uint64(0xFFF)


class BlockIndex:
    """Of one process's blocks, with their ends."""

    def __init__(self, blocks: Table) -> None:
        self._blocks = blocks.take(np.lexsort((blocks["alloc_ns"], blocks["address"])))
        self._addresses, ranks = np.unique(self._blocks["address"], return_inverse=True)
        self._times = np.sort(self._blocks["alloc_ns"])
        self._keys = self._key(ranks, self._blocks["alloc_ns"])

    def _key(self, ranks: Integers, times: Integers) -> Integers:
        return ranks * (len(self._times) + 1) + np.searchsorted(self._times, times, "right")

    def _exactly_at(self, addresses: NDArray[np.uint64], times: Integers, only_shared: bool) -> Integers:
        keys = self._key(np.searchsorted(self._addresses, addresses), times)
        at, blocks = np.searchsorted(self._keys, keys, "right") - 1, self._blocks
        there = (
            (blocks["address"][at] == addresses) & (blocks["alloc_ns"][at] <= times) & (times < blocks["end_ns"][at])
        )
        return np.where(there & (blocks["source"][at] == Source.SHARED if only_shared else True), blocks["id"][at], 0)

    def ids(self, addresses: NDArray[np.uint64], times: Integers) -> Integers:
        """0 where there was none."""
        if not len(self._blocks):
            return np.zeros(len(addresses), np.int64)
        ids = self._exactly_at(addresses, times, False)
        # A storage in shared memory may begin after a header.
        missing = np.flatnonzero((ids == 0) & (addresses != 0))
        ids[missing] = self._exactly_at(addresses[missing] & _PAGE_MASK, times[missing], True)
        return ids
