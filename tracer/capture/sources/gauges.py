"""Reads each process's memory use as the kernel, malloc and the GPU's driver see it."""

import contextlib
import struct
import time
from collections.abc import Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np

from tracer.capture.options import Options
from tracer.capture.processes.traced import Traced
from tracer.capture.sources.base import Capture, EventBatch, Source
from tracer.failures import survived
from tracer.model.codes import Gauge
from tracer.model.schema import GAUGE
from tracer.model.tables import Table, join, project, where
from tracer.target.process.glibc import free_resident_bytes
from tracer.target.process.pages import Pages

_SHORTEST_PERIOD = 0.4
# Readings hold a process's memory map for a moment, so they are spaced by what they cost.
_PERIOD_PER_COST = 100
_BUDGET_SHARE = 0.2
_READING = np.dtype([(name, GAUGE[name]) for name in ("process", "device", "gauge", "value")])
_STATUS = {"RssAnon": Gauge.ANONYMOUS, "RssFile": Gauge.FILE, "VmSwap": Gauge.SWAP, "VmSize": Gauge.MAPPED}


def _kilobytes(text: str) -> dict[str, int]:
    fields = (line.split() for line in text.split("\n") if line.endswith(" kB"))
    return {words[0].rstrip(":"): 1024 * int(words[1]) for words in fields if len(words) == 3 and words[1].isdigit()}


def _host_readings(subject: Traced) -> dict[Gauge, int]:
    """Whatever is wrong with one process costs only its own readings."""
    with (
        survived("read a process's memory use", Exception),
        contextlib.closing(subject.live.copy()) as process,
    ):
        status = _kilobytes(process.text("status"))
        if subject.record.forked:
            # Its RSS is mostly its parent's pages. Only those that it has copied or made are its own.
            private = _kilobytes(process.text("smaps_rollup"))["Private_Dirty"]
            return {Gauge.PRIVATE: private, Gauge.MAPPED: status["VmSize"]}
        with contextlib.closing(Pages(process)) as pages:
            free = free_resident_bytes(pages)
        readings = {gauge: status[name] for name, gauge in _STATUS.items()}
        return readings if free is None else readings | {Gauge.HEAP_FREE: free}
    return {}


class Gauges(Source):
    def __init__(self, capture: Capture) -> None:
        super().__init__(capture)
        budget = capture.options.budget
        self._period_per_cost = max(_PERIOD_PER_COST, 1 / (budget * _BUDGET_SHARE)) if budget else _PERIOD_PER_COST
        self._device_totals = capture.programs.maps["device_totals"]
        self._thread = ThreadPoolExecutor(1, "gauges")
        self._round: Future[Table] | None = None
        self._taken: list[Table] = []
        self._due = 0.0

    @staticmethod
    def is_wanted(options: Options) -> bool:
        return options.memory

    def _subjects(self) -> dict[int, Traced]:
        return {number: each for number, each in self.capture.processes.items() if each.enabled_ns}

    def _device_readings(self, subjects: Mapping[int, Traced]) -> Iterator[tuple[int, int, Gauge, int]]:
        pids, users = {number: subject.live.pid for number, subject in subjects.items()}, set()
        for key in list(self._device_totals):
            number, device = struct.unpack("II", key)
            if number not in pids:
                self._device_totals.delete(key)
            elif value := self._device_totals.get(key):
                users.add(number)
                for gauge, size in zip((Gauge.ALLOCATED, Gauge.RESERVED), struct.unpack("qq", value), strict=True):
                    yield number, device, gauge, size
        if users:
            from tracer.target.process import nvml

            used = nvml.bytes_by_pid()
            yield from ((number, 0, Gauge.DRIVER, used[pids[number]]) for number in users if pids[number] in used)

    def _read(self, subjects: Mapping[int, Traced]) -> Table:
        began = time.thread_time()
        readings = [(number, 0, *item) for number, each in subjects.items() for item in _host_readings(each).items()]
        readings += self._device_readings(subjects)
        rows = project(np.array(readings, _READING), GAUGE, read_ns=time.monotonic_ns())
        self._due = time.monotonic() + max(_SHORTEST_PERIOD, self._period_per_cost * (time.thread_time() - began))
        return rows

    def _collect(self, wait: bool) -> None:
        if self._round and (wait or self._round.done()):
            self._taken.append(self._round.result())
            self._round = None

    def poll(self) -> None:
        self._collect(wait=False)
        if not self._round and time.monotonic() >= self._due and (subjects := self._subjects()):
            self._round = self._thread.submit(self._read, subjects)

    def at_boundary(self) -> None:
        self._collect(wait=True)
        self._taken.append(self._read(self._subjects()))

    def consume(self, batch: EventBatch) -> None:
        rows, self._taken = join(self._taken, GAUGE), []
        batch.chunk.add("gauges", where(rows, np.isin(rows["process"], list(self.capture.processes))))

    def close(self) -> None:
        self._thread.shutdown()
