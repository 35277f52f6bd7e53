"""Joins the ways in which one process's heap is followed, so that each byte is counted by one of them."""

import contextlib
import struct
import time
from collections.abc import Callable

import numpy as np

from probes.layouts import MAPPINGS_ACCOUNT, METER
from symbolizer.memory import Unreadable
from tracer.capture.blocks.lifetimes import Lifetimes
from tracer.capture.bpf.programs import Programs
from tracer.capture.heap.events import HeapEvent
from tracer.capture.heap.kept import Kept
from tracer.capture.heap.malloc_samples import MallocSamples
from tracer.capture.heap.malloc_windows import Cycle, MallocWindows
from tracer.capture.heap.mappings import Mappings
from tracer.capture.heap.python_objects import LargeBlocks, PythonObjects
from tracer.capture.heap.python_scans import PythonScans
from tracer.capture.heap.reading import Reading
from tracer.capture.processes.governor import READING_COST
from tracer.capture.processes.traced import ProbeSet, Traced
from tracer.capture.stacks.catalog import Catalog
from tracer.failures import survived
from tracer.model.definitions import ENOUGH_SCANS, Definitions
from tracer.model.tables import Table
from tracer.target.heap.growth import Round
from tracer.target.heap.helper import HeapHelper

# These are shares of the budget. The rest is a margin for what is not measured.
_MALLOC_SHARE, _MAPPINGS_SHARE, _SCANS_SHARE = 0.5, 0.1, 0.3
_MOST_CLAIMED = 200_000
_SMALLEST_PAGE = 4096
_COLUMNS = ["kind", "address", "size", "old_address", "flags", "stack", "tid", "time"]


class ProcessHeap:
    def __init__(
        self, programs: Programs, process: Traced, blocks: Lifetimes, catalog: Catalog, definitions: Definitions
    ) -> None:
        self._programs, self._process = programs, process
        self._reading: Callable[[], Reading] = lambda: Reading(process, blocks, definitions)
        self._account = struct.pack("I", process.number | MAPPINGS_ACCOUNT)
        self._claimed: dict[int, None] = {}
        self.kept = Kept(process.number, blocks, catalog)
        self._samples = MallocSamples(process.number, programs.maps["malloc_samples"], self.kept, self._claimed)
        self._mappings = Mappings(self.kept, self._claimed)
        large = LargeBlocks(self._samples.has_written, self._claim)
        watchpoint = programs.loaded["on_watchpoint"]
        self._objects = PythonObjects(process.live, watchpoint, self.kept, self._mappings.arenas, large)
        self.windows: MallocWindows | None = None
        self.scans: PythonScans | None = None
        self._cycles: list[Cycle] = []
        self._rounds: list[tuple[Round, int]] = []

    def start(self, budget: float, trap_ns: int, malloc: tuple[ProbeSet, ProbeSet] | None, helper: HeapHelper) -> None:
        process, meter = self._process, np.zeros(1, METER)
        meter["scale"], meter["credit_from_ns"] = round(1 / (budget * _MAPPINGS_SHARE)), time.monotonic_ns() - 10**9
        self._programs.maps["meters"].set(self._account, meter.tobytes())
        if malloc:
            self.windows = MallocWindows(self._programs, process, *malloc, trap_ns, budget * _MALLOC_SHARE)
            self.windows.start()
        if process.image.python:
            self.scans = PythonScans(helper, process, process.image.python, budget * _SCANS_SHARE)
            self.scans.start()

    def add(self, events: Table) -> None:
        for kind, address, size, old_address, word, stack, tid, time_ns in events[_COLUMNS].tolist():
            if kind == HeapEvent.MALLOC:
                self._samples.took(address, size, word, stack, tid)
            elif kind == HeapEvent.FREE:
                self._samples.gave(address)
            elif kind == HeapEvent.MAP:
                self._mappings.mapped(address, size, word, stack, tid, time_ns)
            elif kind == HeapEvent.UNMAP:
                self._mappings.unmapped(address, size)
            elif kind == HeapEvent.REMAP:
                self._mappings.remapped(old_address, word * _SMALLEST_PAGE, address, size, stack, tid, time_ns)
            else:
                self._objects.resized(address, size, stack, tid)

    def _claim(self, blocks: list[int]) -> None:
        if len(self._claimed) > _MOST_CLAIMED:
            self._claimed.clear()
        self._claimed |= dict.fromkeys(blocks)
        for block in blocks:
            self._samples.drop(block)
            self._mappings.drop(block)

    def check(self, horizon_ns: int) -> None:
        """Takes in what the threads have found, once all events up to the horizon have been added."""
        while self.scans and not self.scans.rounds.empty():
            self._rounds.append(self.scans.rounds.get())
        # A collector that lags has scans that are later than the chunk that it is writing.
        while self._rounds and self._rounds[0][0].scans_ns[1] <= horizon_ns:
            found, cost_ns = self._rounds.pop(0)
            self._process.reading_cost_ns += cost_ns
            self._process.record.heap_scans = min(ENOUGH_SCANS, self._process.record.heap_scans + 1)
            self._objects.add(found)
        self._objects.write()
        self._objects.check_lengths()
        while self.windows and not self.windows.cycles.empty():
            self._cycles.append(self.windows.cycles.get())
        began = time.thread_time_ns()
        with survived("read a heap", Unreadable), contextlib.closing(self._reading()) as reading:
            while self._cycles and self._cycles[0].end_ns <= horizon_ns:
                self._process.reading_cost_ns += self._cycles[0].cost_ns
                self._samples.end_cycle(self._cycles.pop(0), reading)
            self._samples.confirm_newest(horizon_ns, reading)
            self._mappings.check(horizon_ns, reading)
        self._process.reading_cost_ns += round(READING_COST * (time.thread_time_ns() - began))

    def stop(self) -> None:
        """Takes out the probes. Call `close` to wait for that."""
        self._programs.maps["meters"].delete(self._account)
        for thread in (self.windows, self.scans):
            if thread:
                thread.stopping.set()

    def close(self) -> None:
        self.stop()
        if self.windows:
            self.windows.join()
        self._objects.close()
        self._samples.close()
