"""Reads the storages of blocks from the census again, as their frees may pass unseen under sampling or a budget."""

import time
from collections import deque

import numpy as np

from probes.layouts import BLOCK_KEY
from tracer.capture.bpf.syscall import Map
from tracer.failures import survived
from tracer.model.census import Census
from tracer.model.codes import Provider
from tracer.model.schema import OPEN
from tracer.model.tables import Table, project, where
from tracer.target.process.live import LiveProcess
from tracer.target.pytorch.layout import first_field

_CHECKS_AT_A_TIME = 500
_SWEEP_SECONDS = 10


class OlderBlocks:
    def __init__(self, watched: Map) -> None:
        """`watched` is the kernel's map of the blocks whose frees it sends under sampling."""
        self._watched = watched
        # By process: each block's ID, its StorageImpl and that one's data.
        self._storages: dict[int, deque[tuple[int, int, int]]] = {}
        self._ended: set[int] = set()
        self._swept = 0.0

    def adopt(self, number: int, rows: Table, census: Census, is_sampled: bool) -> None:
        rows = where(rows, rows["end_ns"] == OPEN)
        by_address = {each.block_address: each for each in census.storages}
        storages = (by_address[address] for address in rows["address"].tolist())
        pairs = zip(rows["id"].tolist(), storages, strict=True)
        self._storages[number] = deque((block, each.owner, each.address) for block, each in pairs)
        for key in project(where(rows, (rows["source"] == Provider.ALLOCATOR) & is_sampled), BLOCK_KEY):
            # With a full map, the block stays live for ever. It is never taken for growth.
            with survived("watch an older block", OSError):
                self._watched.set(key.tobytes(), b"\1")

    def gone(self, number: int, process: LiveProcess, check_all: bool) -> list[int]:
        """Checks the next few blocks in turn, and returns the IDs of those that are no longer there."""
        storages, gone = self._storages.get(number, deque()), []
        for _ in range(len(storages) if check_all else min(len(storages), _CHECKS_AT_A_TIME)):
            block, owner, data = storage = storages.popleft()
            if first_field(process.read, owner) == data:
                storages.append(storage)
            else:
                gone.append(block)
        # A process that is dying held its blocks to the last.
        return gone if process.has_memory else []

    def forget(self, number: int) -> None:
        self._storages.pop(number, None)
        self._ended.add(number)

    def sweep(self) -> None:
        """Takes the blocks of processes that have ended out of the kernel's map."""
        if self._ended and time.monotonic() > self._swept + _SWEEP_SECONDS:
            for key in list(self._watched):
                if int(np.frombuffer(key, BLOCK_KEY)["process"][0]) in self._ended:
                    self._watched.delete(key)
            self._ended, self._swept = set(), time.monotonic()
