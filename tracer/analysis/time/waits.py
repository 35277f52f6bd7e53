"""Tells what a thread waits for from its stack. To the kernel most waits are a futex, and some look like work."""

import os
import re
from collections.abc import Sequence

from tracer.analysis.attribution.sites import is_system
from tracer.model.definitions import NATIVE_ORIGINS, Frame, Origin
from tracer.model.threads import Wait

_GPU = re.compile(
    r"cu(da)?(Stream|Device|Ctx|Event)Synchronize|hip(Stream|Device|Event)Synchronize"
    r"|cudaMemcpy(_ptds)?$|hipMemcpyWithStream|c10::(cuda|hip)::(memcpy_and_sync|stream_synchronize|device_synchronize)"
)
_COLLECTIVE = re.compile(r"c10d::|gloo::|nccl")
# The threads of a backend wait for work here, and for the network.
_IDLE = re.compile(
    r"c10::ThreadPool::main_loop|torch::autograd::ReadyQueue::pop|blas_thread_server|threadpool_main|thread_main$"
)
_BACKEND_LOOP = re.compile(r"c10d::.*(runLoop|[wW]atchdog|[hH]eartbeat|Daemon)|gloo::transport::.*Loop::run")
_OPENMP = ("libgomp", "libomp", "libiomp")
_LOADER_WAITS = ("_try_get_data", "_get_data")


def is_openmp(frame: Frame) -> bool:
    return os.path.basename(frame.library or "").startswith(_OPENMP)


def is_in_torch(frame: Frame, path: str) -> bool:
    return frame.origin == Origin.TORCH and path in (frame.file or "")


def _of_native(native: Sequence[Frame], is_blocked: bool) -> Wait | None:
    """`native` are the frames inside the innermost Python frame."""
    names = [frame.name or "" for frame in native]
    if any(map(_GPU.match, names)):
        return Wait.GPU
    # OpenMP's barriers spin before they sleep, and its own code does little else.
    if (own := next((frame for frame in native if not is_system(frame)), None)) and is_openmp(own):
        return Wait.THREAD_POOL
    if not is_blocked:
        return None
    inner = next((name for name in names if _COLLECTIVE.match(name) or _IDLE.match(name)), None)
    if inner is None:
        return None
    return Wait.THREAD_POOL if _IDLE.match(inner) or _BACKEND_LOOP.match(inner) else Wait.COLLECTIVE


def wait_in(frames: Sequence[Frame], blocked_on: Wait | None) -> Wait | None:
    """Refines what the kernel says, which is None for a thread that runs. `frames` are innermost first."""
    if blocked_on is Wait.GIL:
        return blocked_on
    python = [frame for frame in frames if frame.origin not in NATIVE_ORIGINS]
    native = frames[: frames.index(python[0])] if python else frames
    if found := _of_native(native, blocked_on is not None):
        return found
    if blocked_on is None:
        return None
    # Only the standard library's queues and locks may lie between PyTorch's frame and the wait.
    caller = next((frame for frame in python if frame.origin != Origin.STDLIB), None)
    if caller and caller.name in _LOADER_WAITS and is_in_torch(caller, "/utils/data/"):
        return Wait.DATALOADER
    if caller and caller is python[0] and is_in_torch(caller, "/distributed_c10d.py"):
        return Wait.COLLECTIVE
    return blocked_on
