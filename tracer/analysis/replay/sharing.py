"""Shared memory counts once, however many processes map it."""

from collections import Counter

import numpy as np

from tracer.model.tables import Integers, Mask, Table, where

_REMEMBERED_FILES = 1 << 20


class SharedOnce:
    def __init__(self) -> None:
        self._mappings: Counter[tuple[int, int]] = Counter()
        self._seen: dict[tuple[int, int], int] = {}

    def repeats(self, shares: Integers, sizes: Integers, signs: Integers) -> list[int]:
        """Finds the changes that do not count: only a file's first mapping adds, and only its last one subtracts."""
        found = []
        for at in np.flatnonzero(shares).tolist():
            file, sign = (int(shares[at]), int(sizes[at])), int(signs[at])
            self._mappings[file] += sign
            if self._mappings[file] != (sign > 0):
                found.append(at)
            elif sign < 0:
                del self._mappings[file]
        return found

    def is_first(self, rows: Table) -> Mask:
        """The answer is false for a mapping of what another process mapped before."""
        first = np.ones(len(rows), bool)
        for at in np.flatnonzero(rows["share"]).tolist():
            file, process = (int(rows["share"][at]), int(rows["bytes"][at])), int(rows["process"][at])
            first[at] = self._seen.setdefault(file, process) == process
        if len(self._seen) > _REMEMBERED_FILES:
            self._seen = dict(list(self._seen.items())[_REMEMBERED_FILES // 2 :])
        return first


def distinct_blocks(live: Table) -> Table:
    """Keeps one row for each shared file, among blocks that are live at one moment."""
    shared = np.flatnonzero(live["share"])
    files = np.stack([live["share"][shared].astype(np.int64), live["bytes"][shared]], axis=1)
    keep = live["share"] == 0
    keep[shared[np.unique(files, axis=0, return_index=True)[1]]] = True
    return where(live, keep)
