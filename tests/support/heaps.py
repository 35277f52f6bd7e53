"""Records a heap until the trace has enough readings. A fixed duration would give too few on a busy machine."""

import time

from harness import eventually

from tracer.model.codes import Domain
from tracer.store.reader import Trace

READINGS = 8


def _readings(path, domain):
    """Counts the scans of Python's containers, or else the chunks that have a block of the domain."""
    with Trace(str(path)) as trace:
        chunks = list(trace.chunks(0, frozenset({"allocations", "gains"})))
    scans = {time_ns for chunk in chunks for time_ns in chunk["gains"]["read_ns"].tolist()}
    if domain == "python" and scans:
        return len(scans)
    return sum(Domain[domain.upper()] in chunk["allocations"]["domain"].tolist() for chunk in chunks)


def record_heap(live, target, domain, *options):
    recording = live.record(target, "--heap", *options)

    def has_enough_readings():
        # Reading the trace more often would take processor time from the recorder.
        time.sleep(1)
        return _readings(recording.trace.path, domain) >= READINGS

    eventually(has_enough_readings)
    return recording.stop()
