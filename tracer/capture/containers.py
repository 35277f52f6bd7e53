"""`record --holders` also finds the Python containers that grew between the start of the recording and its end."""

import contextlib
import functools
import time
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace

import numpy as np

from tracer.capture.overtime import Overtime, Work, processes
from tracer.capture.processes.traced import Traced
from tracer.capture.sources.base import Capture
from tracer.failures import explain, log
from tracer.model.census import Hold
from tracer.model.codes import Domain, Trait
from tracer.model.definitions import Container, Holding
from tracer.model.tables import Table, estimated_bytes, where
from tracer.target.heap.containers import Named, grown
from tracer.target.heap.helper import HeapHelper
from tracer.target.heap.snapshot import Snapshot, Tree, snapshot_of
from tracer.target.process.live import LiveProcess

# A program that has just begun is still importing, and every module would seem to grow.
_START_UP_NS = 3_000_000_000
_MOST_PROCESSES, _MOST_CONTAINERS = 16, 200


def _holdings(rows: Table, path: str) -> Iterator[Holding]:
    sizes, counts = Counter[int](), Counter(rows["stack"].tolist())
    for stack, size in zip(rows["stack"].tolist(), estimated_bytes(rows).tolist(), strict=True):
        sizes[stack] += size
    for stack, size in sizes.items():
        yield Holding(int(rows["process"][0]), stack, path, Hold.PATH, size, counts[stack], size)


def _heap_holdings(live: Table, snapshot: Snapshot, named: list[Named]) -> Iterator[Holding]:
    arrays, items = where(live, live["domain"] == Domain.NUMPY), where(live, live["traits"] & Trait.IN_CONTAINER != 0)
    for each in named:
        yield from _holdings(
            where(arrays, np.isin(arrays["address"].astype(np.int64), each.arrays)), each.container.path
        )
    addresses = np.unique(items["address"]).astype(np.int64)
    numbers = [each for each in snapshot.graph.index(addresses).tolist() if each >= 0 and snapshot.is_reached(each)]
    for address, path in zip(snapshot.graph.addresses[numbers].tolist(), snapshot.paths(numbers), strict=True):
        yield from _holdings(where(items, items["address"] == address), path)


def _compare(process: Traced, before: Future[Tree], live: Table) -> tuple[list[Holding], list[Container]]:
    tree = before.result()
    with contextlib.closing(process.live.copy()) as copy, snapshot_of(copy) as snapshot:
        named = grown(tree, snapshot)
        holdings = list(_heap_holdings(where(live, live["process"] == process.number), snapshot, named))
    return holdings, [replace(each.container, process=process.number) for each in named]


class GrowingContainers:
    def __init__(self, capture: Capture) -> None:
        self._capture = capture
        self._thread = ThreadPoolExecutor(1, "containers")
        self._earlier: dict[int, Future[Tree]] = {}
        self._helper: HeapHelper | None = None

    def _tree(self, live: LiveProcess) -> Tree:
        self._helper = self._helper or HeapHelper()
        with contextlib.closing(live.copy()) as process:
            return self._helper.tree(process)

    def update(self) -> None:
        """Begins the first reading of each process that is due."""
        for number in self._earlier.keys() - self._capture.processes.keys():
            self._earlier.pop(number).cancel()
        for number, each in self._capture.processes.items():
            due_ns = 0 if each.record.gap_start_ns is None else each.record.attached_ns + _START_UP_NS
            is_due = each.image.python and number not in self._earlier and time.monotonic_ns() >= due_ns
            if is_due and len(self._earlier) < _MOST_PROCESSES:
                self._earlier[number] = self._thread.submit(self._tree, each.live)

    def finish(self, live: Table, overtime: Overtime) -> None:
        """Reads each process again. `live` are the blocks that the trace ends with."""
        definitions, traced = self._capture.definitions, self._capture.processes
        begun = {number: each for number, each in self._earlier.items() if not each.cancel() and number in traced}
        for done, (number, before) in enumerate(begun.items()):
            process, work = traced[number], Work("finding the containers that grew", processes(len(begun) - done))
            try:
                if found := overtime.run(work, functools.partial(_compare, process, before, live)):
                    definitions.holdings += found[0]
                    definitions.containers += found[1]
                else:
                    self._capture.warn("the search for containers that grew was cut short")
            except Exception as error:  # Whatever one process's memory does to the search, the trace is kept.
                log.debug("could not compare the objects of process %d", process.live.pid, exc_info=True)
                if process.live.has_memory:
                    self._capture.warn(f"the containers of process {process.live.pid} are unknown: {explain(error)}")
        ranked = sorted(definitions.containers, key=lambda each: -each.bytes_per_second)
        definitions.containers = ranked[:_MOST_CONTAINERS]

    def close(self) -> None:
        self._thread.shutdown(wait=False, cancel_futures=True)
        if self._helper:
            self._helper.close()
