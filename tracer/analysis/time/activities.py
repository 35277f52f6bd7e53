"""Tells to which part of a step a thread's time belongs, from its stack and from its state."""

import enum
import functools

import numpy as np

from tracer.analysis.attribution.sites import Phase, phase_of
from tracer.analysis.replay.view import View
from tracer.analysis.time.waits import is_in_torch, wait_in
from tracer.model.definitions import Definitions, Frame, Stack
from tracer.model.tables import Integers, Table
from tracer.model.threads import Span, Wait

_COMPILER_FILES = ("/_dynamo/convert_frame.py", "/_inductor/compile_fx.py", "/_inductor/async_compile.py")


class Activity(enum.IntEnum):
    DATA_WAIT = 0
    FORWARD = 1
    BACKWARD = 2
    OPTIMIZER = 3
    COLLECTIVES = 4
    COMPILE = 5
    GC = 6
    GIL_WAIT = 7
    GPU_WAIT = 8
    CORE_WAIT = 9
    OTHER = 10

    @property
    def label(self) -> str:
        return self.name.lower()


_OF_PHASE = {
    Phase.BACKWARD: Activity.BACKWARD,
    Phase.OPTIMIZER: Activity.OPTIMIZER,
    Phase.OPTIMIZER_SETUP: Activity.OPTIMIZER,
}


def activity_of(definitions: Definitions, stack: Stack, kind: Span) -> Activity:
    frames = [definitions.frames[number] for number in stack.frames]
    wait = wait_in(frames, kind.wait)
    if kind is Span.RUNNABLE:
        return Activity.CORE_WAIT
    if wait is Wait.GIL:
        return Activity.GIL_WAIT
    # The compiler makes most of the garbage that is collected while it runs.
    if any(is_in_torch(frame, file) for frame in frames for file in _COMPILER_FILES):
        return Activity.COMPILE
    if kind is Span.COLLECTING:
        return Activity.GC
    if wait is Wait.GPU:
        return Activity.GPU_WAIT
    if wait is Wait.COLLECTIVE or any(is_in_torch(frame, "/distributed_c10d.py") for frame in frames):
        return Activity.COLLECTIVES
    if any(is_in_torch(frame, "/utils/data/") for frame in frames):
        return Activity.DATA_WAIT
    is_forward = stack.ops or any(frame.name == "_call_impl" and is_in_torch(frame, "/nn/") for frame in frames)
    return _OF_PHASE.get(phase_of(definitions, stack), Activity.FORWARD if is_forward else Activity.OTHER)


class Activities:
    def __init__(self, view: View) -> None:
        self._definitions, self._states = view.definitions, view.thread_states
        self.of = functools.cache(self._of)

    def frames(self, stack: int) -> list[Frame]:
        return [self._definitions.frames[number] for number in self._definitions.stacks[stack].frames]

    def _of(self, stack: int, state: Span) -> Activity:
        return activity_of(self._definitions, self._definitions.stacks[stack], state)

    def waits_for(self, stack: int, state: Span) -> Wait | None:
        return None if state is Span.RUNNABLE else wait_in(self.frames(stack), state.wait)

    def of_spans(self, spans: Table) -> Integers:
        pairs, places = np.unique(spans["stack"].astype(np.int64) << 32 | spans["kind"], return_inverse=True)
        found = [self.of(pair >> 32, self._states[pair & 0xFFFFFFFF]) for pair in pairs.tolist()]
        return np.array(found, np.int64)[places]
