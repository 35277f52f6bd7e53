"""What each process held before the recording, found while the probes are already live."""

import contextlib
import threading
import time
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field

import numpy as np

from probes.layouts import Event
from tracer.capture.sources.budget import READING_COST, READING_SHARE
from tracer.model.census import Census
from tracer.model.codes import Provider, State
from tracer.model.errors import Failure
from tracer.model.schema import ALLOCATION, OPEN
from tracer.model.tables import Table, empty, join, project, sorted_by, where
from tracer.target.process.live import LiveProcess
from tracer.target.pytorch.census import take_census

_SHORTEST_PAUSE = 0.2
_TOUCH = np.dtype([("address", "u8"), ("time_ns", "i8"), ("freed", "?")])


@dataclass
class _Pending:
    census: Future[Census]
    parent: int | None
    # The first event at each address since the probes went live.
    touched: Table = field(default_factory=lambda: empty(_TOUCH))
    unwrapped: set[int] = field(default_factory=set)


def _scan(pid: int, stop: threading.Event, budget: float) -> Census:
    began = time.monotonic()

    def should_stop() -> bool:
        """Under a budget, first waits until what has been read so far is paid for."""
        paid = began + process.reading_ns / 1e9 * READING_COST / (budget * READING_SHARE) if budget else 0.0
        return stop.wait(paid - time.monotonic()) if paid > time.monotonic() + _SHORTEST_PAUSE else stop.is_set()

    try:
        with contextlib.closing(LiveProcess(pid)) as process:
            census = take_census(process, should_stop)
            census.cost_ns = round(process.reading_ns * READING_COST)
            return census
    except (OSError, Failure) as error:
        return Census(pid, warnings=[str(error)])


def _touches(rows: Table, time_column: str, freed: bool) -> Table:
    touches = project(rows, _TOUCH)
    touches["time_ns"], touches["freed"] = rows[time_column], freed
    return touches


class OpeningCensus:
    def __init__(self, budget: float) -> None:
        self._budget = budget
        self._thread = ThreadPoolExecutor(1, "census")
        self._pending: dict[int, _Pending] = {}
        self._addresses: dict[int, set[tuple[int, int]]] = {}
        self.stop = threading.Event()

    def begin(self, number: int, pid: int, forked_from: int | None) -> None:
        self._pending[number] = _Pending(self._thread.submit(_scan, pid, self.stop, self._budget), forked_from)

    @property
    def is_scanning(self) -> bool:
        return not all(pending.census.done() for pending in self._pending.values())

    @property
    def is_pending(self) -> bool:
        return bool(self._pending)

    def finished(self) -> list[int]:
        """Ask before reading the ring: then every event from during those scans is among what is read."""
        return [number for number, pending in self._pending.items() if pending.census.done()]

    def watch_wraps(self, events: Table) -> None:
        for number, pending in self._pending.items():
            own = where(events, (events["process"] == number) & (events["kind"] == Event.FREE))
            # Which of the two words is the buffer's address depends on the release.
            pending.unwrapped.update(own["address"].tolist(), own["size"].tolist())

    def watch(self, allocations: Table, older_frees: Table) -> None:
        for number, pending in self._pending.items():
            born, older = (where(rows, rows["process"] == number) for rows in (allocations, older_frees))
            new = join([_touches(born, "alloc_ns", False), _touches(older, "time_ns", True)], _TOUCH)
            touched = join([pending.touched, sorted_by(new, "time_ns")], _TOUCH)
            pending.touched = touched.take(np.unique(touched["address"], return_index=True)[1])

    def take(self, number: int) -> tuple[Table, Census]:
        """The blocks that were there before the probes, with the ends of those that have gone since."""
        pending = self._pending.pop(number)
        census, touched = pending.census.result(), pending.touched
        # A forked worker has its parent's blocks at the same addresses, and the same pages behind them.
        inherited = self._addresses.get(pending.parent or 0, set())
        storages = [s for s in census.storages if s.source is Provider.SHARED or (s.address, s.bytes) not in inherited]
        storages = [s for s in storages if s.source is not Provider.WRAPPED or s.address not in pending.unwrapped]
        self._addresses[number] = {(each.address, each.bytes) for each in census.storages} if self._pending else set()
        rows = np.zeros(len(storages), ALLOCATION)
        for name in ("address", "bytes", "device", "source", "share"):
            rows[name] = [getattr(storage, name) for storage in storages]
        # A storage may begin after a header, within the mapping that the probes will report.
        rows["address"] &= ~np.where(rows["source"] == Provider.SHARED, 0xFFF, 0).astype(np.uint64)
        rows["process"], rows["census"], rows["end_ns"], rows["weight"] = number, True, OPEN, 1
        if len(touched):
            first = touched.take(np.minimum(np.searchsorted(touched["address"], rows["address"]), len(touched) - 1))
            seen = first["address"] == rows["address"]
            rows["end_ns"][seen], rows["state"][seen] = first["time_ns"][seen], State.FREED
            # If the first event there was an allocation, the scan saw a block that is traced already.
            rows = where(rows, ~seen | first["freed"])
        return rows, census

    def drop(self, number: int) -> None:
        self._pending.pop(number, None)
        self._addresses.pop(number, None)

    def close(self) -> None:
        self.stop.set()
        self._thread.shutdown(cancel_futures=True)
