"""Readings of each process's memory as the kernel, malloc and the GPU's driver see it."""

import contextlib
import struct
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

import numpy as np

from symbolizer.memory import Unreadable
from tracer.capture.bpf.syscall import Map
from tracer.log import survived
from tracer.model.codes import Gauge
from tracer.model.schema import GAUGE
from tracer.model.tables import Table, join
from tracer.target.process.glibc import free_resident_bytes
from tracer.target.process.live import LiveProcess
from tracer.target.process.pages import Pages

_SHORTEST_PERIOD = 0.4
# Readings hold a process's memory map for a moment, so they are spaced by what they cost.
_PERIOD_PER_COST = 100
_BUDGET_SHARE = 0.2
_STATUS = {"RssAnon": Gauge.ANONYMOUS, "RssFile": Gauge.FILE, "VmSwap": Gauge.SWAP, "VmSize": Gauge.MAPPED}


class Subject(NamedTuple):
    number: int
    pid: int
    forked: bool


def _kilobytes(text: str) -> dict[str, int]:
    fields = (line.split() for line in text.split("\n") if line.endswith(" kB"))
    return {words[0].rstrip(":"): 1024 * int(words[1]) for words in fields if len(words) == 3 and words[1].isdigit()}


def _host_readings(subject: Subject) -> dict[Gauge, int]:
    with (
        survived("read a process's memory use", OSError, Unreadable, KeyError),
        contextlib.closing(LiveProcess(subject.pid)) as process,
    ):
        status = _kilobytes(process.text("status"))
        if subject.forked:
            # Its RSS is mostly its parent's pages. Only those that it has copied or made are its own.
            return {
                Gauge.PRIVATE: _kilobytes(process.text("smaps_rollup"))["Private_Dirty"],
                Gauge.MAPPED: status["VmSize"],
            }
        with contextlib.closing(Pages(process)) as pages:
            free = free_resident_bytes(pages)
        readings = {gauge: status[name] for name, gauge in _STATUS.items()}
        return readings if free is None else readings | {Gauge.HEAP_FREE: free}
    return {}


class Gauges:
    def __init__(self, device_totals: Map, budget: float) -> None:
        self._period_per_cost = max(_PERIOD_PER_COST, 1 / (budget * _BUDGET_SHARE)) if budget else _PERIOD_PER_COST
        self._device_totals = device_totals
        self._thread = ThreadPoolExecutor(1, "gauges")
        self._round: Future[Table] | None = None
        self._taken: list[Table] = []
        self._due = 0.0

    def _device_readings(self, subjects: Sequence[Subject]) -> Iterator[tuple[int, int, Gauge, int]]:
        pids, users = {subject.number: subject.pid for subject in subjects}, set()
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

    def _read(self, subjects: Sequence[Subject]) -> Table:
        began = time.thread_time()
        readings = [(each.number, 0, *item) for each in subjects for item in _host_readings(each).items()]
        readings += self._device_readings(subjects)
        rows = np.zeros(len(readings), GAUGE)
        for name, values in zip(("process", "device", "gauge", "value"), zip(*readings, strict=True), strict=False):
            rows[name] = values
        rows["read_ns"] = time.monotonic_ns()
        self._due = time.monotonic() + max(_SHORTEST_PERIOD, self._period_per_cost * (time.thread_time() - began))
        return rows

    def _collect(self, wait: bool) -> None:
        if self._round and (wait or self._round.done()):
            self._taken.append(self._round.result())
            self._round = None

    def read_if_due(self, subjects: Sequence[Subject]) -> None:
        self._collect(wait=False)
        if not self._round and time.monotonic() >= self._due:
            self._round = self._thread.submit(self._read, subjects)

    def read_now(self, subjects: Sequence[Subject]) -> None:
        self._collect(wait=True)
        self._taken.append(self._read(subjects))

    def take(self) -> Table:
        taken, self._taken = self._taken, []
        return join(taken, GAUGE)

    def close(self) -> None:
        self._thread.shutdown()
