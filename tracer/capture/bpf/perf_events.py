"""Takes clock samples through perf events. They need no hardware counters and no uprobe."""

import errno
import fcntl
import os
import struct

from tracer.capture.bpf.syscall import open_perf_event
from tracer.failures import Failure, log
from tracer.target.process.access import kernel_setting
from tracer.target.process.live import LiveProcess

_SOFTWARE, _TASK_CLOCK = 1, 1
_DISABLED, _INHERIT = 1, 2
_ENABLE, _SET_BPF = 0x2400, 0x40042408
_ATTRIBUTE_BYTES = 64


def _open_clock(thread: int, hertz: int) -> int:
    fields = (_SOFTWARE, _ATTRIBUTE_BYTES, _TASK_CLOCK, 10**9 // hertz, 0, 0, _DISABLED | _INHERIT)
    return open_perf_event(struct.pack("IIQQQQQ", *fields).ljust(_ATTRIBUTE_BYTES, b"\0"), thread)


def _refusal(error: OSError) -> Failure:
    paranoia = kernel_setting("/proc/sys/kernel/perf_event_paranoid")
    # The levels above 2 are Debian's and Ubuntu's own.
    if isinstance(error, PermissionError) and paranoia.isdigit() and int(paranoia) > 2:
        return Failure(
            f"the kernel refuses clock samples, as kernel.perf_event_paranoid is {paranoia}",
            "At that level CAP_PERFMON is not enough: run as root, add CAP_SYS_ADMIN, or set it to 2.",
        )
    if error.errno == errno.EMFILE:
        return Failure("there are more threads to sample than files that may be open", "Raise `ulimit -n`.")
    return Failure(
        f"the kernel refuses clock samples: {error.strerror}",
        "In a container, allow perf_event_open; or record without --cpu.",
    )


def require_clock() -> None:
    try:
        os.close(_open_clock(os.getpid(), 1))
    except OSError as error:
        raise _refusal(error) from None


def sample_threads(process: LiveProcess, program: int, hertz: int) -> list[int]:
    """Returns a perf event for each thread. Threads and processes that they start inherit the sampling."""
    events = []
    for thread in process.threads():
        try:
            events.append(_open_clock(thread, hertz))
        except ProcessLookupError as error:
            log.debug("could not sample a thread: %s", error)
            continue
        except OSError as error:
            raise _refusal(error) from None
        fcntl.ioctl(events[-1], _SET_BPF, program)
        fcntl.ioctl(events[-1], _ENABLE, 0)
    return events
