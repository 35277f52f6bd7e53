"""Clock samples through perf events. They need no hardware counters and no uprobe."""

import ctypes
import fcntl
import os
import struct

from tracer.capture.kernel import libc
from tracer.model.errors import Failure
from tracer.target.arch import host
from tracer.target.process import LiveProcess

_SOFTWARE, _TASK_CLOCK = 1, 1
_DISABLED, _INHERIT = 1, 2
_CLOSE_ON_EXEC = 8
_ENABLE, _SET_BPF = 0x2400, 0x40042408
_ATTRIBUTE_BYTES = 64


def sample_threads(process: LiveProcess, program: int, hertz: int) -> list[int]:
    """A descriptor for each thread. Threads and processes that they start inherit the sampling."""
    fields = (_SOFTWARE, _ATTRIBUTE_BYTES, _TASK_CLOCK, 10**9 // hertz, 0, 0, _DISABLED | _INHERIT)
    attributes = ctypes.create_string_buffer(struct.pack("IIQQQQQ", *fields), _ATTRIBUTE_BYTES)
    events = []
    for thread in process.threads():
        event = libc.syscall(host.SYS_PERF_EVENT_OPEN, attributes, thread, -1, -1, ctypes.c_ulong(_CLOSE_ON_EXEC))
        if event >= 0:
            events.append(event)
            fcntl.ioctl(event, _SET_BPF, program)
            fcntl.ioctl(event, _ENABLE, 0)
        elif not isinstance(OSError(ctypes.get_errno(), ""), ProcessLookupError):
            raise Failure(
                f"the kernel refuses to sample process {process.pid}: {os.strerror(ctypes.get_errno())}",
                "In a container, allow perf_event_open; or record without --cpu.",
            )
    return events
