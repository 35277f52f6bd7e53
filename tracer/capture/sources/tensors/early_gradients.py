"""Holds the gradients that are seen before the census is in, when their parameters have no blocks yet."""

import numpy as np
from numpy.typing import NDArray

from tracer.capture.sources.tensors import evidence
from tracer.model.codes import Evidence
from tracer.model.tables import Integers, Table, empty, join, project, where

_MAX_HELD = 1 << 20
# `id` is the gradient's block. `address` and `owner_data` are its parameter's TensorImpl and storage.
_HELD = np.dtype([("id", "i8"), ("address", "u8"), ("owner_data", "u8"), ("generation", "u4")], align=True)


class EarlyGradients:
    def __init__(self) -> None:
        self._held = empty(_HELD)

    def add(self, events: Table, blocks: Integers) -> None:
        """Takes GRADIENT events whose owners had no block, and the block of each gradient."""
        new = where(project(events, _HELD, id=blocks), blocks != 0)
        new = new.take(np.unique(new["id"], return_index=True)[1])
        self._held = join([self._held, new], _HELD)[:_MAX_HELD]

    def forget(self, addresses: NDArray[np.uint64]) -> None:
        """Drops the gradients of the addresses at which a tensor was made or destroyed."""
        self._held = where(self._held, ~np.isin(self._held["address"], addresses))

    def take(self, owners: dict[int, tuple[int, int]], generation: int) -> Table:
        """Returns marks that tie them to their owners, given the data and the block of each TensorImpl now."""
        held = where(self._held, self._held["generation"] == generation)
        now = np.array([owners.get(address, (0, 0)) for address in held["address"].tolist()], np.uint64).reshape(-1, 2)
        ids = np.where((now[:, 0] == held["owner_data"]) & (now[:, 1] != 0), held["id"], 0)
        self._held = where(held, ids == 0)
        return evidence.marks(ids, Evidence.GRADIENT, now[:, 1].astype(np.int64), held["address"])
