"""Drains the rings, routes each event to the sources, and makes chunks of what they write."""

import struct
import time
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from probes.events import KIND_BITS
from tracer.capture.processes.traced import Traced
from tracer.capture.processes.tree import End
from tracer.capture.sources.base import Capture, EventBatch, Source
from tracer.failures import explain
from tracer.model.tables import Chunk, Integers, Table, where

BATCH_EVENTS = 1 << 16


def strictly_rising(times: Integers, after_ns: int) -> Integers:
    """Nudges times to agree with the ring's order, which is the true one, so that sorting by time keeps it."""
    steps = np.arange(1, len(times) + 1)
    return np.maximum.accumulate(np.maximum(times - steps, after_ns)) + steps


class Collector:
    """It asks the kernel for nothing but its rings and maps, so saved ones can stand in for them."""

    def __init__(self, capture: Capture, sources: Sequence[type[Source]]) -> None:
        self.capture = capture
        self.sources = [source(capture) for source in sources]
        self.time_ns = 0  # Where the last chunk ended; 0 until the first process is live.
        self._ending: dict[int, End] = {}
        # A file turns over between chunks, so a chunk must be a small part of it.
        max_size = capture.options.max_size
        self._batch_events = min(BATCH_EVENTS, max(256, max_size // 128)) if max_size else BATCH_EVENTS

    def begin(self, process: Traced) -> None:
        capture = self.capture
        if not self.time_ns:
            self.time_ns = capture.definitions.recording.start_ns = process.record.attached_ns
            capture.definitions.recording.wall_time = time.time()
        capture.processes[process.number], capture.definitions.processes[process.number] = process, process.record
        capture.stacks.begin(process.number, process.live, process.image)
        for source in self.sources:
            source.begin(process)

    def end(self, process: Traced, end: End) -> None:
        """The end takes effect once all of the process's events have been read."""
        self._ending[process.number] = end
        for source in self.sources:
            source.end(process, end.time_ns)

    @property
    def is_filling(self) -> bool:
        ring = self.capture.programs.events
        return ring.pending >= self._batch_events or ring.pending_bytes > ring.size // 4

    def read_details(self) -> None:
        if self.capture.programs.details.pending_bytes:
            for source in self.sources:
                source.before_details()
        for record in self.capture.programs.details.records():
            for handler in self.capture.handlers.get(struct.unpack_from("I", record)[0], ()):
                try:
                    handler(record)
                except Exception as error:  # One target's libraries or code objects must not end everyone's recording.
                    self.capture.warn(f"a stack or a notice could not be decoded: {explain(error)}")

    def drain(self, write: Callable[[Chunk], None], last: bool = False) -> None:
        """Makes chunks of all that is in the ring now."""
        capture = self.capture
        for number, process in capture.processes.items():
            if process.enabled_ns and not process.settings["loader_state"] and capture.stacks.has_replaced_code(number):
                capture.renew_stacks(process)
        for source in self.sources:
            source.before_drain()
        now, pending = time.monotonic_ns(), capture.programs.events.pending
        capture.losses.read(now if last else None)
        for batch in self.batches(now, pending, last):
            self._fill(batch)
            write(batch.chunk)
            for number in batch.chunk.ended:
                capture.stacks.forget(number)
                del capture.processes[number], capture.definitions.processes[number]
        capture.stacks.bound_keys()

    def batches(self, now_ns: int, pending: int, last: bool = False) -> Iterator[EventBatch]:
        """Takes the events that were pending at a time from the ring, and sorts them by type."""
        capture = self.capture
        # Their stacks were all sent before them. Reading on between batches could hold them up without end.
        self.read_details()
        capture.stacks.define_stacks()
        while True:
            wanted = min(pending, self._batch_events)
            events = capture.programs.events.take(wanted)
            pending, is_stuck = pending - len(events), len(events) < wanted
            horizon_ns = int(events["time"].max(initial=self.time_ns)) if pending else now_ns
            events = capture.losses.with_lost_frees(events, horizon_ns)
            events = where(events, np.isin(events["process"], list(capture.processes)))
            events["stack"] = capture.stacks.catalog.look_up(events["stack"])
            events["time"] = strictly_rising(events["time"].astype(np.int64), self.time_ns)
            chunk = Chunk(self.time_ns, max(horizon_ns, int(events["time"][-1:].max(initial=self.time_ns)) + 1))
            self.time_ns = chunk.end_ns
            numbers, events["kind"] = events["kind"] >> KIND_BITS, events["kind"] & (1 << KIND_BITS) - 1
            types = enumerate(capture.programs.assembly.event_types)
            routed = {each: where(events, numbers == number).view(each.layout) for number, each in types}
            yield EventBatch(routed, chunk, horizon_ns, not pending, last)
            if not pending or is_stuck:
                return

    def _fill(self, batch: EventBatch) -> None:
        capture, chunk, catalog = self.capture, batch.chunk, self.capture.stacks.catalog
        records = capture.definitions.processes
        chunk.ended = {n: records[n] for n, end in self._ending.items() if end.time_ns <= batch.horizon_ns}
        for source in self.sources:
            source.consume(batch)
        for name, flags in (("cut_stacks", catalog.is_cut), ("scanned_stacks", catalog.is_scanned)):
            if count := sum(int(np.frombuffer(flags, bool)[each["stack"]].sum()) for each in batch.events.values()):
                capture.losses.count(name, count)
        for number, record in records.items():
            if capture.stacks.is_data_worker(number):
                record.role = "worker"
        for number, record in chunk.ended.items():
            _, time_ns, record.ending, record.status = self._ending.pop(number)
            record.end_ns = min(max(time_ns, chunk.start_ns + 1, (record.last_allocation_ns or 0) + 1), chunk.end_ns)
        for source in self.sources:
            source.settle(batch)

    def checkpoint(self) -> dict[str, Table]:
        live = Chunk(0, 0)
        for source in self.sources:
            for name, rows in source.checkpoint().items():
                live.add(name, rows)
        return live.tables

    def close(self) -> None:
        for source in self.sources:
            source.close()
        self.capture.stacks.close()
