"""`--budget`: keeps each process's probes attached for as long as it can afford them, in windows at random times."""

import random
import struct
import time
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from typing import NamedTuple

import numpy as np

from probes.layouts import METER
from tracer.capture.bpf.syscall import Map
from tracer.capture.processes.attachment import Attachment
from tracer.log import survived
from tracer.model.codes import WindowState
from tracer.model.definitions import Process
from tracer.model.schema import WINDOW
from tracer.model.tables import Chunk, Table, empty, join, where

# Of the budget. The rest is a margin for what is not measured.
PROBES_SHARE, READING_SHARE = 0.7, 0.2
# Of the time for which we read a process's memory, the most that it was seen to lose.
READING_COST = 0.2
_FIRST_CREDIT_NS = 1_000_000_000
_MEAN_REST_NS = 2_500_000_000
_SINGLE_STEP_COST = 5
_SCHEDULER_CLOCK = 2  # As clock_getcpuclockid makes the clock of a process.


class _Reading(NamedTuple):
    """A meter, and the processor time of its process at the same moment."""

    trap_ns: int
    scale: int
    credit_from_ns: int
    spent_ns: int
    hits: int
    closed_ns: int
    seen_hits: int
    allocations: int
    frees: int
    cpu_ns: int

    @property
    def paid_up_ns(self) -> int:
        return self.credit_from_ns + self.spent_ns * self.scale


class Governor:
    """One process's. All of its threads spend from one account, so that none can be slowed by more."""

    def __init__(self, meters: Map, attachment: Attachment, budget: float, trap_ns: int, forget: Callable[[], None]):
        self._meters = meters
        self._attachment = attachment
        self._key = struct.pack("I", attachment.number)
        self._forget_code = forget
        self._closing: list[Future[int]] | None = None  # None while the probes are attached.
        self._at_close: _Reading | None = None  # Until its row has been made.
        self._is_deaf = False  # To the freeing of code.
        self._rest_ns = self._other_ns = 0
        self._spent_at_rest_ns: int | None = None
        self._rows: list[tuple[int, ...]] = []
        self._row_ns = time.monotonic_ns()
        self.opens_ns: int | None = None
        trap_ns *= 1 if all(probe.emulated for probe in attachment.image.c10.probes) else _SINGLE_STEP_COST
        self._told = _Reading(trap_ns, round(1 / (budget * PROBES_SHARE)), *[0] * 8)
        self._open(self._row_ns - _FIRST_CREDIT_NS)

    def _cpu_ns(self) -> int:
        with survived("read a process's processor time", OSError):
            return max(self._told.cpu_ns, time.clock_gettime_ns(~self._attachment.pid << 3 | _SCHEDULER_CLOCK))
        return self._told.cpu_ns

    def _read(self) -> _Reading:
        meter = np.frombuffer(self._meters.get(self._key) or bytes(METER.itemsize), METER)[0]
        return _Reading._make((*meter.item(), self._cpu_ns()))

    def _open(self, credit_from_ns: int) -> None:
        self._told = _Reading(self._told.trap_ns, self._told.scale, credit_from_ns, 0, 0, 0, 0, 0, 0, self._cpu_ns())
        self._closing = self.opens_ns = self._spent_at_rest_ns = None
        self._meters.set(self._key, np.array(self._told[:-1], METER).tobytes())

    def charge(self, nanoseconds: int) -> None:
        """For what is paced on a share of its own."""
        self._other_ns += nanoseconds

    def _add_row(self, now: _Reading, end_ns: int, stretch: WindowState) -> None:
        told, end_ns = self._told, max(self._row_ns, end_ns)
        spent_ns, hits = now.spent_ns - told.spent_ns, now.hits - told.hits
        # Work and not time, as a server that idles with its window open has not been seen at work for that long.
        work_ns = max(now.cpu_ns - told.cpu_ns - spent_ns, (now.cpu_ns - told.cpu_ns) // 20)
        # The reading came some hits after the close.
        seen = {WindowState.OPEN: 1.0, WindowState.CLOSING: max(0, now.seen_hits - told.hits) / max(1, hits)}.get(
            stretch, 0.0
        )
        net_blocks = now.allocations - told.allocations - now.frees + told.frees
        costs = (spent_ns + self._other_ns, work_ns, round(work_ns * seen), hits, net_blocks)
        self._rows.append((self._row_ns, end_ns, *costs, self._attachment.number, stretch))
        self._told, self._other_ns, self._row_ns = now, 0, end_ns

    def pause(self) -> None:
        if self._closing is None and (now := self._read()).closed_ns:
            self._closing, self._at_close = self._attachment.unlink_frequent(self._is_deaf), now
            self._rest_ns = round(_MEAN_REST_NS * random.uniform(0.5, 1.5))

    def resume_if_due(self) -> bool:
        if self._closing is None or self._at_close or not all(each.done() for each in self._closing):
            return False
        now = self._read()
        self._spent_at_rest_ns = now.spent_ns if self._spent_at_rest_ns is None else self._spent_at_rest_ns
        if not self._is_deaf and (now.spent_ns - self._spent_at_rest_ns) * now.scale > _MEAN_REST_NS / 4:
            self._is_deaf = True
            self._closing += self._attachment.unlink_frequent(code_free_too=True)
        self.opens_ns = now.paid_up_ns + self._rest_ns
        if time.monotonic_ns() < self.opens_ns:
            return False
        began = time.thread_time_ns()
        self._attachment.link_frequent()
        if self._is_deaf:
            self._forget_code()
            self._attachment.enable()
        links_ns, now = time.thread_time_ns() - began + sum(each.result() for each in self._closing), self._read()
        self.charge(links_ns)
        self._add_row(now, time.monotonic_ns(), WindowState.RESTING)
        self._open(now.paid_up_ns + links_ns * now.scale)
        return True

    def take_rows(self, now_ns: int) -> Table:
        now = self._read()
        if now.closed_ns:
            self.pause()
        if self._at_close:
            self._add_row(self._at_close, self._at_close.closed_ns, WindowState.CLOSING)
            self._at_close = None
        else:
            self._add_row(now, now_ns, WindowState.OPEN if self._closing is None else WindowState.RESTING)
        rows, self._rows = self._rows, []
        return np.array(rows, WINDOW)

    def close(self) -> None:
        self._meters.delete(self._key)


class Budget:
    def __init__(self, meters: Map, budget: float, trap_ns: int) -> None:
        self._meters = meters
        self._budget = budget
        self._trap_ns = trap_ns
        self._waiting = empty(WINDOW)
        self.governors: dict[int, Governor] = {}

    def govern(self, attachment: Attachment, forget_code: Callable[[], None]) -> None:
        self.governors[attachment.number] = Governor(self._meters, attachment, self._budget, self._trap_ns, forget_code)

    def release(self, number: int, time_ns: int) -> None:
        if governor := self.governors.pop(number, None):
            self._waiting = join([self._waiting, governor.take_rows(time_ns)], WINDOW)
            governor.close()

    def resume(self) -> list[int]:
        """Gives the processes whose windows have just opened."""
        # A close is recorded first, so that no batch of events spans a gap.
        opened, unrecorded = [], self._waiting["process"].tolist()
        for number, governor in self.governors.items():
            # The process has gone, and the notice of that is on its way.
            with survived("open a window", ProcessLookupError):
                opened += [number] * (number not in unrecorded and governor.resume_if_due())
        return opened

    def read_meters(self, now_ns: int) -> None:
        self._waiting = join([self._waiting, *(each.take_rows(now_ns) for each in self.governors.values())], WINDOW)

    def take(self, chunk: Chunk, horizon_ns: int, ended: list[int], processes: Mapping[int, Process]) -> Table:
        """The rows that are due, fitted into the chunk."""
        due = (self._waiting["end_ns"] <= horizon_ns) | np.isin(self._waiting["process"], ended)
        rows, self._waiting = where(self._waiting, due).copy(), where(self._waiting, ~due)
        for at in np.flatnonzero(rows["stretch"] == WindowState.CLOSING).tolist():
            # Another thread may have been in the middle of a hit.
            rows["end_ns"][at] = max(rows["end_ns"][at], processes[int(rows["process"][at])].last_allocation_ns or 0)
        rows["end_ns"] = np.clip(rows["end_ns"], chunk.start_ns + 1, chunk.end_ns)
        rows["start_ns"] = np.minimum(rows["start_ns"], rows["end_ns"])
        return rows
