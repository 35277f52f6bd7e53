"""Finds what each process held before the recording, while the probes are already live."""

import contextlib
import threading
import time
from collections import Counter, defaultdict
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field

import numpy as np

from probes.events import BLOCK_EVENT, BlockEvent
from tracer.capture.blocks.older import OlderBlocks
from tracer.capture.options import Options
from tracer.capture.processes.governor import READING_COST, READING_SHARE
from tracer.capture.processes.traced import Traced
from tracer.capture.sources.base import Capture, EventBatch, Source
from tracer.failures import explain, log
from tracer.model.census import Census
from tracer.model.codes import Domain, Provider, State
from tracer.model.definitions import Frame, Origin, Stack
from tracer.model.schema import ALLOCATION, OPEN
from tracer.model.tables import Table, empty, join, project, sorted_by, where
from tracer.target.process.live import LiveProcess
from tracer.target.pytorch.census import take_census

_SHORTEST_PAUSE = 0.2
_BEFORE = Frame("[before the recording]", None, None, Origin.CENSUS)
_TOUCH = np.dtype([("address", "u8"), ("time_ns", "i8"), ("freed", "?")])


@dataclass
class _Pending:
    """Holds a scan that is under way, and what the probes have seen of the process meanwhile."""

    census: Future[Census]
    touched: Table = field(default_factory=lambda: empty(_TOUCH))  # The first event at each address.
    unwrapped: set[int] = field(default_factory=set)

    def watch(self, number: int, batch: EventBatch) -> None:
        tables = batch.events[BLOCK_EVENT], batch.chunk["allocations"], batch.chunk["older_frees"]
        events, born, freed = (where(rows, rows["process"] == number) for rows in tables)
        ends = where(events, (events["pool"] == Provider.WRAPPED) & (events["kind"] == BlockEvent.FREE))
        self.unwrapped.update(ends["address"].tolist(), ends["other_address"].tolist())
        born = where(born, born["domain"] == Domain.TENSOR)
        new = join([project(born, _TOUCH, time_ns=born["alloc_ns"]), project(freed, _TOUCH, freed=True)], _TOUCH)
        touched = join([self.touched, sorted_by(new, "time_ns")], _TOUCH)
        self.touched = touched.take(np.unique(touched["address"], return_index=True)[1])

    def older_blocks(self, inherited: set[tuple[int, int]]) -> Table:
        """Returns the blocks that were there before the probes, with the ends of those that have gone since."""
        # A forked worker has its parent's blocks at the same addresses, and the same pages behind them.
        storages, touched = self.census.result().storages, self.touched
        storages = [s for s in storages if s.source is Provider.SHARED or (s.address, s.bytes) not in inherited]
        storages = [s for s in storages if s.source is not Provider.WRAPPED or s.address not in self.unwrapped]
        rows = np.zeros(len(storages), ALLOCATION)
        for name in ("bytes", "device", "source", "share"):
            rows[name] = [getattr(storage, name) for storage in storages]
        rows["address"] = [storage.block_address for storage in storages]
        rows["census"], rows["end_ns"], rows["weight"] = True, OPEN, 1
        if len(touched):
            first = touched.take(np.minimum(np.searchsorted(touched["address"], rows["address"]), len(touched) - 1))
            seen = first["address"] == rows["address"]
            rows["end_ns"][seen], rows["state"][seen] = first["time_ns"][seen], State.FREED
            # If the first event there was an allocation, the scan saw a block that is traced already.
            rows = where(rows, ~seen | first["freed"])
        return rows


def _scan(live: LiveProcess, stop: threading.Event, budget: float) -> Census:
    began = time.monotonic()

    def should_stop() -> bool:
        """Under a budget, it first waits until what has been read so far is paid for."""
        paid = began + process.reading_ns / 1e9 * READING_COST / (budget * READING_SHARE) if budget else 0.0
        return stop.wait(paid - time.monotonic()) if paid > time.monotonic() + _SHORTEST_PAUSE else stop.is_set()

    try:
        with contextlib.closing(live.copy()) as process:
            census = take_census(process, should_stop)
            census.cost_ns = round(process.reading_ns * READING_COST)
            return census
    except Exception as error:  # Whatever one process's memory does to the scan, the recording goes on.
        log.debug("the census of process %d failed", live.pid, exc_info=True)
        return Census(live.pid, warnings=[explain(error)])


class OpeningCensus(Source):
    def __init__(self, capture: Capture) -> None:
        super().__init__(capture)
        self._thread = ThreadPoolExecutor(1, "census")
        self._stop = threading.Event()
        self._pending: dict[int, _Pending] = {}
        self._finished: list[int] = []
        self._addresses: dict[int, set[tuple[int, int]]] = {}
        self._older = OlderBlocks(capture.programs.maps["watched"])
        self._windows_checked: Counter[int] = Counter()
        self._gone: dict[int, list[int]] = defaultdict(list)
        self._is_winding_down = False

    @staticmethod
    def is_wanted(options: Options) -> bool:
        return options.census and options.memory

    def begin(self, process: Traced) -> None:
        if process.record.gap_start_ns is None:
            scan = self._thread.submit(_scan, process.live, self._stop, self.capture.options.budget)
            self._pending[process.number] = _Pending(scan)

    def poll(self) -> None:
        for number, process in self.capture.processes.items():
            if process.windows_opened > self._windows_checked[number]:
                self._windows_checked[number] = process.windows_opened
                self._check_older_blocks(process, check_all=False)

    def _check_older_blocks(self, process: Traced, check_all: bool) -> None:
        began = time.thread_time_ns()
        self._gone[process.number] += self._older.gone(process.number, process.live, check_all)
        process.reading_cost_ns += round(READING_COST * (time.thread_time_ns() - began))

    def before_drain(self) -> None:
        self._finished = [number for number, pending in self._pending.items() if pending.census.done()]

    def consume(self, batch: EventBatch) -> None:
        for number, pending in self._pending.items():
            pending.watch(number, batch)
        gone, self._gone = self._gone, defaultdict(list)
        for number, ids in gone.items():
            if ids:
                batch.chunk.add("endings", self.capture.blocks.end_as_unknown(number, ids, batch.chunk.end_ns))

    def settle(self, batch: EventBatch) -> None:
        for number in batch.chunk.ended:
            for state in (self._pending, self._addresses, self._windows_checked):
                state.pop(number, None)
            self._older.forget(number)
        if batch.is_caught_up:
            found = [self._adopt(self.capture.processes[n], batch) for n in self._finished if n in self._pending]
            batch.chunk.census = join(found, ALLOCATION) if found else None
            self._older.sweep()

    def _adopt(self, process: Traced, batch: EventBatch) -> Table:
        capture, number, pending = self.capture, process.number, self._pending.pop(process.number)
        census = batch.censuses[number] = pending.census.result()
        rows = pending.older_blocks(self._addresses.get(process.forked_from or 0, set()))
        self._addresses[number] = {(each.address, each.bytes) for each in census.storages} if self._pending else set()
        rows["process"], rows["alloc_ns"] = number, capture.definitions.recording.start_ns - 1
        rows["stack"] = capture.stacks.catalog.stack(Stack((capture.stacks.catalog.frame(_BEFORE),)))
        rows = capture.blocks.adopt(number, rows)
        for warning in census.warnings:
            capture.warn(f"the census of process {process.live.pid} is partial: {warning}")
        process.record.has_census = not census.warnings
        process.reading_cost_ns += census.cost_ns
        if capture.options.budget or capture.options.sample_bytes:
            self._older.adopt(number, rows, census, is_sampled=capture.options.sample_bytes > 0)
            self._check_older_blocks(process, check_all=True)
        return rows

    def is_ready(self) -> bool:
        """Until the census is in, nothing that is seen of an older tensor object can be tied to its block."""
        return not (self.capture.options.tensors and self._pending)

    def wind_down(self, hurry: bool) -> bool:
        if hurry or self.capture.options.budget:
            self._stop.set()
        elif not self._is_winding_down and not all(each.census.done() for each in self._pending.values()):
            self.capture.say("finishing the census; Ctrl-C cuts it short")
        self._is_winding_down = True
        return not self._pending

    def close(self) -> None:
        self._stop.set()
        self._thread.shutdown(cancel_futures=True)
