"""Stands in for the kernel, so that the collector can be fed the bytes of its rings with no root."""

import collections
import struct
from types import SimpleNamespace

import numpy as np

from probes.events import KIND_BITS
from tracer.capture.bpf.ring import DetailRing, EventRing
from tracer.capture.collector import Collector
from tracer.capture.options import Options
from tracer.capture.processes.traced import Traced
from tracer.capture.sources.base import Capture
from tracer.capture.sources.registry import assembly_of
from tracer.model.definitions import Process


class DictMap(dict):
    set = dict.__setitem__

    def take(self, key):
        return self.pop(key, None)

    delete = take


def ring_bytes(records):
    """Frames records as the kernel does: each has its length in a header of 8 bytes, and is padded to 8."""
    return b"".join(struct.pack("I4x", len(each)) + each + bytes(-len(each) % 8) for each in records)


class Replayed:
    """Runs the real collector and sources, and keeps the chunks that they make."""

    def __init__(self, sources, **options):
        options = Options(**{"native": False, **options})
        self.programs = SimpleNamespace(assembly=assembly_of(sources), maps=collections.defaultdict(DictMap))
        self.capture = Capture(self.programs, options, options.recording([]), print)
        self.collector = Collector(self.capture, sources)
        self.chunks = []

    def begin(self, number, time_ns):
        record = Process(100 + number, 1, "job", None, time_ns)
        process = Traced(self.programs, number, None, SimpleNamespace(python=None), record)
        self.collector.begin(process)
        return process

    def event(self, event_type, kind, time, process=1, **fields):
        record = np.zeros(1, event_type.layout)
        kind |= self.programs.assembly.event_types.index(event_type) << KIND_BITS
        for name, value in {"kind": kind, "time": time, "process": process, **fields}.items():
            record[name] = value
        return record.tobytes()

    def count(self, loss, total):
        key = struct.pack("I", self.programs.assembly.losses.index(loss))
        self.programs.maps["counters"][key] = struct.pack("Q", total)

    def feed(self, events=b"", details=b"", last=False):
        self.programs.events, self.programs.details = EventRing.of_bytes(events), DetailRing.of_bytes(details)
        self.collector.drain(self.chunks.append, last)

    def rows(self, table, *columns):
        return [row for chunk in self.chunks for row in chunk[table][list(columns)].tolist()]

    def lifetimes(self):
        """Returns (address, bytes, alloc_ns, end_ns, state) for each block, with its ending from any chunk."""
        endings = {block: rest for block, *rest in self.rows("endings", "id", "end_ns", "state")}
        rows = self.rows("allocations", "id", "address", "bytes", "alloc_ns", "end_ns", "state")
        return [(*row[1:4], *endings.get(row[0], row[4:])) for row in rows]
