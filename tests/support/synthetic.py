"""Traces of made-up events, written through the real pairing and the real writer."""

import numpy as np

from probes.events import BLOCK_EVENT, POOL_BITS, BlockEvent
from tracer.capture.blocks.lifetimes import Lifetimes
from tracer.capture.blocks.pairing import close_chunk
from tracer.model.codes import Domain
from tracer.model.definitions import Definitions, Frame, Origin, Process, Recording, Stack
from tracer.model.schema import BLOCKS
from tracer.model.tables import Chunk
from tracer.store.output import Output
from tracer.store.writer import Writer

START = 10**12
PID = 100


def as_events(rows):
    """Makes events of rows of (nanoseconds after START, kind, address, bytes, line[, process[, device[, domain]]])."""
    events = np.zeros(len(rows), BLOCK_EVENT.layout)
    for name, column in zip(("time", "kind", "address", "size", "stack"), zip(*rows, strict=True), strict=False):
        events[name] = column
    events["process"] = [row[5] if len(row) > 5 else 1 for row in rows]
    events["device"] = [row[6] if len(row) > 6 else 0 for row in rows]
    events["pool"] = [row[7] << POOL_BITS if len(row) > 7 else 0 for row in rows]
    events["tid"] = PID + events["process"] - 1
    events["time"] += START
    return events


def from_lifetimes(lifetimes):
    """Makes rows for `as_events` of (seconds at allocation, seconds at free or None, bytes, line)."""
    rows = []
    for address, (born, died, size, line) in enumerate(lifetimes, 1):
        rows.append((int(born * 1e9), BlockEvent.ALLOCATE, address, size, line))
        if died is not None:
            rows.append((int(died * 1e9), BlockEvent.FREE, address, 0, 0))
    return [(time + order, *rest) for order, (time, *rest) in enumerate(sorted(rows), 1)]


def write_trace(path, rows, per_chunk=1000, end_ns=None, name="f", file="job.py", **options):
    """Writes the rows of `as_events` as a trace in which stack N is line N of `file`, and returns its path."""
    events = as_events(rows)
    domains = [Domain(code).name.lower() for code in np.unique(events["pool"] >> POOL_BITS).tolist() if code]
    definitions = Definitions(Recording(START, root_pid=PID, domains=domains, stopped_by="duration"))
    for line in range(1, 10):
        definitions.frames.append(Frame(name, file, line, Origin.USER, name))
        definitions.stacks.append(Stack((line - 1,), (name,)))
    for number in (1, 2):
        definitions.processes[number] = Process(PID + number - 1, 1, name, "3.11", START, first_allocation_ns=START)
    lifetimes, output = Lifetimes(), Output(str(path))
    writer, time_ns = Writer(output, definitions, lambda: {"allocations": lifetimes.live()}, **options), START
    for at in range(0, len(events), per_chunk):
        batch = events[at : at + per_chunk]
        chunk = Chunk(time_ns, int(batch["time"][-1]))
        lifetimes.pair(batch, chunk)
        close_chunk(chunk, BLOCKS, [])
        writer.write(chunk)
        time_ns = chunk.end_ns
    writer.write(Chunk(time_ns, max(time_ns, START + (end_ns or 0)) + 1))
    writer.close()
    output.close()
    return str(path)
