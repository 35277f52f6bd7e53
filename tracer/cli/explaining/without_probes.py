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


def pause_until(moment: float, should_stop: Callable[[], bool]) -> bool:
    """Tells whether the user let it wait for that long."""
    while time.monotonic() < moment and not should_stop():
        time.sleep(0.05)
    return not should_stop()


def take_readings(root: LiveProcess, seconds: float, should_stop: Callable[[], bool]) -> list[Readings]:
    """Returns fewer readings if the job exits or the user will not wait."""
    heap, taken, began = HeapReader(), list[Readings](), time.monotonic()
    for number in range(_READINGS):
        if taken and not (pause_until(began + seconds * number / (_READINGS - 1), should_stop) and root.has_memory):
            break
        with survived("read a job that is exiting", *((Failure, OSError) if taken else ())):
            time_ns, tensors = time.monotonic_ns(), read_family(root, True, find_holders)
            taken.append(Readings(time_ns, tensors, read_family(root, True, heap.grown_since_last)))
    return taken
