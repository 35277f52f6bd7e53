"""A tensor's ID is that of the first block that it, or any tensor that shared a block with it, viewed."""

import numpy as np

from tracer.model.tables import Integers, Table


class TensorIds:
    def __init__(self, links: Table) -> None:
        first: dict[int, int] = {}

        def root(block: int) -> int:
            while first.setdefault(block, block) != block:
                first[block] = first[first[block]]
                block = first[block]
            return block

        for block, successor in links.tolist():
            earlier, later = sorted((root(block), root(successor)))
            first[later] = earlier
        blocks = sorted(first)
        self._blocks = np.array(blocks, np.int64)
        self._firsts = np.array([root(block) for block in blocks], np.int64)

    def of(self, blocks: Integers) -> Integers:
        if not len(self._blocks):
            return blocks
        at = np.minimum(np.searchsorted(self._blocks, blocks), len(self._blocks) - 1)
        return np.where(self._blocks[at] == blocks, self._firsts[at], blocks)
