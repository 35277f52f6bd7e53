"""Gathers what `explain` can learn by reading a job's memory alone."""

import time
from collections.abc import Callable

from tracer.failures import Failure, survived
from tracer.model.census import Readings
from tracer.target.family import read_family
from tracer.target.heap.holders import HeapReader
from tracer.target.holders import find_holders
from tracer.target.process.live import LiveProcess

# Growth between two readings may be a step's swing. It counts only if it is there again at the third.
_READINGS = 3


def take_readings(root: LiveProcess, seconds: float, should_stop: Callable[[], bool]) -> list[Readings]:
    """Returns fewer readings if the job exits or the user will not wait."""
    heap, taken, began = HeapReader(), list[Readings](), time.monotonic()
    for number in range(_READINGS):
        while time.monotonic() < began + seconds * number / (_READINGS - 1) and not should_stop():
            time.sleep(0.05)
        if taken and (should_stop() or not root.has_memory):
            break
        with survived("read a job that is exiting", *((Failure, OSError) if taken else ())):
            time_ns, tensors = time.monotonic_ns(), read_family(root, True, find_holders)
            taken.append(Readings(time_ns, tensors, read_family(root, True, heap.grown_since_last)))
    return taken
