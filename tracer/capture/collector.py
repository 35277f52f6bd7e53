"""From the rings to chunks of a trace."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterator

import numpy as np

from probes.layouts import EVENT, Counter, Event
from tracer.capture.blocks.lifetimes import Lifetimes
from tracer.capture.blocks.losses import Losses
from tracer.capture.blocks.pairing import settle
from tracer.capture.bpf.calibration import trap_ns
from tracer.capture.bpf.programs import Programs
from tracer.capture.bpf.ring import EventRing
from tracer.capture.options import Options
from tracer.capture.sources.budget import READING_COST, Budget
from tracer.capture.sources.gauges import Gauges
from tracer.capture.sources.older_blocks import OlderBlocks
from tracer.capture.sources.tensors.objects import TensorTracking
from tracer.capture.stacks.decoder import Details
from tracer.model.codes import WindowState
from tracer.model.definitions import Definitions, Frame, Origin, Process, Stack
from tracer.model.schema import ALLOCATION, ENDING, LAYOUTS
from tracer.model.tables import Chunk, Integers, Table, join, project, where
from tracer.target.image import Image
from tracer.target.process.live import LiveProcess

BATCH_EVENTS = 1 << 16
_MAX_WARNINGS = 50
_BEFORE = Frame("[before the recording]", None, None, Origin.CENSUS)


def strictly_rising(times: Integers, after_ns: int) -> Integers:
    """The ring's order is the true one. Times are nudged to agree, so that sorting by time keeps it."""
    steps = np.arange(1, len(times) + 1)
    return np.maximum.accumulate(np.maximum(times - steps, after_ns)) + steps


class Collector:
    def __init__(
        self, programs: Programs, definitions: Definitions, options: Options, say: Callable[[str], None]
    ) -> None:
        self._say = say
        self.losses = Losses(programs, definitions.recording)
        self._ending: dict[int, tuple[int, str, int | None]] = {}
        self.time_ns = 0
        self.definitions = definitions
        self.details = Details(programs, definitions, options.debug_folders, self.warn)
        self.chains = self.details.chains
        self.ring = EventRing(programs.maps["events"].descriptor, programs.ring_bytes, EVENT)
        self.lifetimes = Lifetimes(options)
        self.census = self.lifetimes.census
        self.gauges = Gauges(programs.maps["device_totals"], options.budget)
        self.budget = Budget(programs.maps["meters"], options.budget, trap_ns(programs)) if options.budget else None
        self._is_partial = bool(options.budget or options.sample_bytes)
        self._older = OlderBlocks(programs.maps["watched"] if options.sample_bytes else None)
        self._live_processes: dict[int, LiveProcess] = {}
        self._gone: dict[int, list[int]] = defaultdict(list)
        # Processes whose stacks the kernel must send anew.
        self.stale: set[int] = set()
        self.tensors = (
            TensorTracking(definitions, self.details.module_names, self.stale.add) if options.tensors else None
        )
        self.allocations = 0
        self.ops = 0
        self.samples = 0
        # A file turns over between chunks, so a chunk must be a small part of it.
        self.batch_events = min(BATCH_EVENTS, max(256, options.max_size // 128)) if options.max_size else BATCH_EVENTS

    def warn(self, warning: str) -> None:
        warnings = self.definitions.recording.warnings
        if warning not in warnings and len(warnings) < _MAX_WARNINGS:
            warnings.append(warning)
            self._say(f"warning: {warning}")

    def take_lifecycle(self) -> list[bytes]:
        self.details.drain()
        notices, self.details.lifecycle = self.details.lifecycle, []
        return notices

    def begin_process(self, number: int, record: Process, process: LiveProcess, image: Image) -> None:
        if not self.time_ns:
            self.time_ns = self.definitions.recording.start_ns = record.attached_ns
            self.definitions.recording.wall_time = time.time()
        self.definitions.processes[number] = record
        self._live_processes[number] = process
        self.details.begin_process(number, process, image)
        if self.tensors:
            self.tensors.begin_process(number, process.pid)

    def end_process(self, number: int, time_ns: int, ending: str, status: int | None) -> None:
        """Takes effect once all of its events have been read."""
        self._ending[number] = time_ns, ending, status
        del self._live_processes[number]
        if self.budget:
            self.budget.release(number, time_ns)

    def check_older_blocks(self, number: int, check_all: bool = False) -> None:
        if number in self._live_processes:
            began = time.thread_time_ns()
            self._gone[number] += self._older.gone(number, self._live_processes[number], check_all)
            self._charge(number, round(READING_COST * (time.thread_time_ns() - began)))

    def _charge(self, number: int, nanoseconds: int) -> None:
        if self.budget and number in self.budget.governors:
            self.budget.governors[number].charge(nanoseconds)

    def chunks(self, last: bool = False) -> Iterator[Chunk]:
        """All that is in the ring now. Each chunk must be written before the next is asked for."""
        censused, read = self.census.finished(), self.tensors.finished_readings() if self.tensors else []
        now, pending = time.monotonic_ns(), self.ring.pending
        self.losses.read(now if last else None)
        if self.budget:
            self.budget.read_meters(now)
        while True:
            wanted = min(pending, self.batch_events)
            events = self.ring.take(wanted)
            pending -= len(events)
            self.details.drain()
            self.details.define_stacks()
            # Everything that happened up to the horizon has been read.
            horizon = now if not pending else int(events["time"].max(initial=self.time_ns))
            chunk, ended = self._chunk(events, horizon, [] if pending else read)
            if not pending:
                chunk.census = self._adopt_census([number for number in self.census.finished() if number in censused])
            yield chunk
            for number in ended:
                self.details.forget_process(number)
                self._older.forget(number)
                del self.definitions.processes[number]
            if not pending or len(events) < wanted:
                break
        self.details.bound_keys()
        self._older.sweep()
        if self.tensors and not last:
            self.tensors.read_if_due()

    def _chunk(self, events: Table, horizon: int, read: list[int]) -> tuple[Chunk, list[int]]:
        events = self.losses.frees.merge_into(events, horizon)
        events = where(events, np.isin(events["process"], list(self.definitions.processes)))
        if self.chains.unobserved:
            events = where(events, ~np.isin(events["key"], np.fromiter(self.chains.unobserved, np.uint64)))
        events["key"] = self.details.catalog.look_up(events["key"])
        events["time"] = strictly_rising(events["time"].astype(np.int64), self.time_ns)
        last_event_ns = int(events["time"][-1]) if len(events) else self.time_ns
        chunk = Chunk(self.time_ns, max(horizon, last_event_ns + 1))
        self.time_ns = chunk.end_ns

        kinds = np.ascontiguousarray(events["kind"])
        if self.tensors:
            has_signature = kinds < Event.TENSOR_CREATE
            events["extra"][has_signature] = self.details.catalog.look_up(events["extra"][has_signature])
        of_blocks = where(events, (kinds <= Event.LOST_FREE) | (kinds == Event.BORROW))
        before = self.lifetimes.live() if self.tensors else None
        chunk.tables = self.lifetimes.pair(of_blocks)
        if self.tensors and before is not None:
            self.tensors.add_to(chunk, where(events, kinds >= Event.TENSOR_CREATE), of_blocks, before, read)
        gauges = self.gauges.take()
        chunk.tables["gauges"] = where(gauges, np.isin(gauges["process"], list(self.definitions.processes)))
        self.allocations += len(chunk["allocations"])
        chunk.tables["ops"] = _ops(where(events, (kinds >= Event.OP_RETURNED) & (kinds <= Event.OP_VANISHED)))
        chunk.tables["samples"] = _stamped(where(events, kinds == Event.SAMPLE), LAYOUTS["samples"])
        chunk.tables["out_of_memory"] = _failures(where(events, kinds == Event.OUT_OF_MEMORY))
        self.ops += len(chunk["ops"])
        self.samples += len(chunk["samples"])
        catalog = self.details.catalog
        for name, flags in (("cut_stacks", catalog.is_cut), ("scanned_stacks", catalog.is_scanned)):
            if count := int(np.frombuffer(flags, bool)[events["key"]].sum()):
                self.losses.count(name, count)
        self._note_activity(chunk["allocations"])
        self._note_activity(chunk["tensors"])
        return chunk, self._end_lifetimes(chunk, horizon)

    def _end_lifetimes(self, chunk: Chunk, horizon: int) -> list[int]:
        """Those that a loss or the end of a process leaves open. Gives the processes that ended."""
        endings, ends = [chunk["endings"]], {}
        ended = [number for number, (time_ns, _, _) in self._ending.items() if time_ns <= horizon]
        if self.budget:
            windows = chunk.tables["windows"] = self.budget.take(chunk, horizon, ended, self.definitions.processes)
            for closing in windows[windows["stretch"] == WindowState.CLOSING]:
                endings.append(self.lifetimes.close_window(int(closing["process"]), int(closing["end_ns"])))
        gone, self._gone = self._gone, defaultdict(list)
        endings += [self.lifetimes.doubt_some(number, ids, chunk.end_ns) for number, ids in gone.items() if ids]
        if self.losses.is_in_doubt(Counter.UNPLACED_FREES, horizon, bool(ended)):
            endings.append(self.lifetimes.doubt_all(chunk.end_ns))
        for number in ended:
            record = self.definitions.processes[number]
            time_ns, record.ending, record.status = self._ending.pop(number)
            record.end_ns = min(max(time_ns, chunk.start_ns + 1, (record.last_allocation_ns or 0) + 1), chunk.end_ns)
            ends[number] = record.end_ns
            endings.append(self.lifetimes.end_process(number, record.end_ns))
        chunk.tables["endings"] = settle(chunk["allocations"], join(endings, ENDING))
        if self.tensors:
            self.tensors.finish_chunk(chunk, ends, self.losses.is_in_doubt(Counter.TENSORS, horizon, bool(ended)))
        return ended

    def _adopt_census(self, numbers: list[int]) -> Table | None:
        found, catalog = [], self.details.catalog
        for number in numbers:
            record, stack = self.definitions.processes[number], catalog.stack(Stack((catalog.frame(_BEFORE),)))
            rows, census = self.lifetimes.adopt_census(number, self.definitions.recording.start_ns - 1, stack)
            for warning in census.warnings:
                self.warn(f"the census of process {record.pid} is partial: {warning}")
            record.has_census = not census.warnings
            self._charge(number, census.cost_ns)
            if self._is_partial:
                self._older.adopt(number, rows, census)
                self.check_older_blocks(number, check_all=True)
            if self.tensors:
                self.tensors.look_at(number, census.tensors)
            found.append(rows)
        return join(found, ALLOCATION) if found else None

    def checkpoint(self) -> dict[str, Table]:
        return {"allocations": self.lifetimes.live()} | ({"tensors": self.tensors.live()} if self.tensors else {})

    @property
    def is_reading(self) -> bool:
        """Whether a census or a reading of names has yet to be matched with the events up to its end."""
        return self.census.is_pending or bool(self.tensors and self.tensors.is_reading)

    def close(self) -> None:
        for part in (self.census, self.tensors, self.gauges, self.details):
            if part:
                part.close()

    def _note_activity(self, born: Table) -> None:
        for number in np.unique(born["process"]).tolist():
            times, record = born["alloc_ns"][born["process"] == number], self.definitions.processes[number]
            record.first_allocation_ns = record.first_allocation_ns or int(times.min())
            record.last_allocation_ns = max(record.last_allocation_ns or 0, int(times.max()))


def _ops(events: Table) -> Table:
    ops = project(events, LAYOUTS["ops"])
    ops["start_ns"], ops["end_ns"], ops["self_ns"] = events["address"], events["time"], events["size"]
    ops["stack"], ops["signature"], ops["outcome"] = events["key"], events["extra"], events["kind"] - Event.OP_RETURNED
    return ops


def _stamped(events: Table, layout: np.dtype[np.void]) -> Table:
    rows = project(events, layout)
    rows["time_ns"], rows["stack"] = events["time"], events["key"]
    return rows


def _failures(events: Table) -> Table:
    failures = _stamped(events, LAYOUTS["out_of_memory"])
    failures["bytes"] = np.where(events["size"] < 0, np.iinfo(np.int64).max, events["size"])
    return failures
