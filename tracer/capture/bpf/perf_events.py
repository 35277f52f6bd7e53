"""Takes clock samples through perf events. They need no hardware counters and no uprobe."""

import fcntl
import struct

from tracer.capture.bpf.syscall import open_perf_event
from tracer.failures import Failure, log
from tracer.target.process.live import LiveProcess

_SOFTWARE, _TASK_CLOCK = 1, 1
_DISABLED, _INHERIT = 1, 2
_ENABLE, _SET_BPF = 0x2400, 0x40042408
_ATTRIBUTE_BYTES = 64


def sample_threads(process: LiveProcess, program: int, hertz: int) -> list[int]:
    """Returns a perf event for each thread. Threads and processes that they start inherit the sampling."""
    fields = (_SOFTWARE, _ATTRIBUTE_BYTES, _TASK_CLOCK, 10**9 // hertz, 0, 0, _DISABLED | _INHERIT)
    attributes, events = struct.pack("IIQQQQQ", *fields).ljust(_ATTRIBUTE_BYTES, b"\0"), []
    for thread in process.threads():
        try:
            events.append(open_perf_event(attributes, thread))
        except ProcessLookupError as error:
            log.debug("could not sample a thread: %s", error)
            continue
        except OSError as error:
            raise Failure(
                f"the kernel refuses to sample process {process.pid}: {error.strerror}",
                "In a container, allow perf_event_open; or record without --cpu.",
            ) from None
        fcntl.ioctl(events[-1], _SET_BPF, program)
        fcntl.ioctl(events[-1], _ENABLE, 0)
    return events
