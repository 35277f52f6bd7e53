"""Merges a thread's Python frames and its native ones into one stack in call order."""

from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass

from tracer.capture.stacks.native import NativeStack
from tracer.capture.stacks.op_chains import UNOBSERVED
from tracer.capture.stacks.python import Run
from tracer.capture.stacks.symbols import Known
from tracer.model.definitions import Stack
from tracer.target.process.binaries import Binary


@dataclass
class Unmerged:
    python: list[Run]
    borrowed: list[Run]  # Of the thread that waits in backward().
    native: NativeStack
    probed_ops: tuple[str, ...] | None
    python_cut: bool
    module: int


def merge(stack: Unmerged, known: Mapping[tuple[Binary | None, int], Known]) -> Stack:
    native = [known[binary, address] for binary, address, _ in stack.native.frames]
    runs, frames = deque(stack.python), []
    # A run of Python frames goes just inside the native frame that holds its anchor.
    tops = [sp for _, _, sp in stack.native.frames[1:]]
    for each, top in zip(native, [*tops, 0], strict=False):
        while runs and 0 < runs[0].anchor < top:
            frames += runs.popleft().frames
        frames.append(each.frame)
    if not native or any(each.serves_backward for each in native):
        runs += stack.borrowed
    frames += [frame for run in runs for frame in run.frames]

    ops = stack.probed_ops
    if ops is None and native:
        ops = tuple(each.op for each in reversed(native) if each.op and each.op not in UNOBSERVED)
    node = next((each.node for each in native if each.node), None)
    return Stack(tuple(frames), ops, stack.python_cut or stack.native.cut, node, stack.native.scanned, stack.module)
