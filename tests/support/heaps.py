"""Records a heap for a number of readings, as a busy machine takes fewer in a second."""

import time

from harness import eventually

from tracer.model.codes import Domain
from tracer.model.tables import where
from tracer.store.reader import Trace

READINGS = 8


def _readings(path, domain):
    with Trace(str(path)) as trace:
        chunks = list(trace.chunks(0, frozenset({"allocations", "gains"})))
    scans = {time_ns for chunk in chunks for time_ns in chunk["gains"]["read_ns"].tolist()}
    rows = (where(each["allocations"], each["allocations"]["domain"] == Domain[domain.upper()]) for each in chunks)
    return len(scans) if domain == "python" and scans else sum(len(each) > 0 for each in rows)


def record_heap(live, target, domain, *options):
    recording = live.record(target, "--heap", *options)
    eventually(lambda: time.sleep(1) or _readings(recording.trace.path, domain) >= READINGS)
    return recording.stop()
