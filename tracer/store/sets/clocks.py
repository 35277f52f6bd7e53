"""Each boot of each host has its own monotonic clock. The wall clock relates them."""

from collections.abc import Sequence
from typing import NamedTuple

from tracer.failures import Failure
from tracer.store.reader import Trace

# The wall clock is read a moment after the other, and may be stepped. A reboot moves it by far more.
_SAME_BOOT_NS = 5_000_000_000
_LATEST_WALL_TIME = 4e9


class Alignment(NamedTuple):
    trace: Trace
    boot: int  # Recordings that have the same one share a clock, PIDs and shared memory.
    shift_ns: int


def _wall_ns(trace: Trace) -> int:
    wall_time = trace.definitions.recording.wall_time
    if not 0 <= wall_time < _LATEST_WALL_TIME or not 0 <= trace.definitions.recording.start_ns <= trace.start_ns:
        raise Failure(f"{trace.path} has an impossible start time", "Read it without the others.")
    return round(wall_time * 1e9)


def align(traces: Sequence[Trace]) -> list[Alignment]:
    """Aligns recordings to the clock of the one that began first, in the order in which they began."""
    boots: list[tuple[str, int]] = []  # A host, and the wall time at which its clock was 0.
    aligned = []
    for trace in sorted(traces, key=lambda each: (_wall_ns(each), each.start_ns, each.definitions.recording.host)):
        recording = trace.definitions.recording
        zero_ns = _wall_ns(trace) - recording.start_ns if recording.wall_time else 0
        same = (n for n, (host, at) in enumerate(boots) if host == recording.host and abs(at - zero_ns) < _SAME_BOOT_NS)
        if (boot := next(same, len(boots))) == len(boots):
            boots.append((recording.host, zero_ns))
        aligned.append(Alignment(trace, boot, boots[boot][1] - boots[0][1]))
        if not 0 <= trace.start_ns + aligned[-1].shift_ns <= trace.end_ns + aligned[-1].shift_ns < 1 << 62:
            raise Failure(f"the times of {trace.path} cannot be related to the others", "Read it without them.")
    return aligned
