"""Follows the steps of each job: how long they take, what they consist of, and whether they have stopped."""

import random
import time
from collections import Counter, deque
from dataclasses import dataclass, field

import numpy as np

from tracer.analysis.live import Job
from tracer.analysis.replay.backward import step_marks
from tracer.analysis.time.activities import Activity, activity_of
from tracer.capture.processes.traced import Pace, Traced
from tracer.capture.session import Sink
from tracer.capture.sources.base import Capture
from tracer.capture.threads.snapshot import ThreadReader
from tracer.failures import survived
from tracer.model.definitions import Stack
from tracer.model.schema import LAYOUTS
from tracer.model.tables import Chunk, Table, empty, join, where
from tracer.model.threads import Span

_PASSES_KEPT = 1000
_LEAST_STEPS = 3
_LOOKS_KEPT, _LEAST_LOOKS = 300, 10
# A pause of fewer steps than this is no stop, however long the steps are.
_STEPS_TO_STALL = 10
# From outside, a thread that waits for a core looks as if it ran.
_PARTS: list[Activity] = [each for each in Activity if each is not Activity.CORE_WAIT]


@dataclass(frozen=True)
class Stepping:
    seconds: float  # The mean of the last steps.
    shares: dict[Activity, float]  # Empty until there have been enough looks.
    is_stalled: bool


@dataclass
class _Track:
    reader: ThreadReader
    passes: Table = field(default_factory=lambda: empty(LAYOUTS["backward_passes"]))
    looks: deque[tuple[Stack, Span]] = field(default_factory=lambda: deque(maxlen=_LOOKS_KEPT))
    blind_ns: int = 0  # When the probe was last seen to be out.
    look_ns: int = 0  # When the next look is due.
    tid: int = 0
    step_ns: float = 0.0
    is_stalled: bool = False


class StepWatch(Sink):
    """A job's threads have no perf events here, so its time is split by a look from outside now and then."""

    def __init__(self, capture: Capture, stall_seconds: float, split_seconds: float) -> None:
        self._capture, self._stall_ns = capture, 1e9 * stall_seconds
        self._look_period_ns = 1e9 * split_seconds / _LOOKS_KEPT
        self._tracks: dict[int, _Track] = {}

    def write(self, chunk: Chunk) -> None:
        passes = chunk["backward_passes"]
        for number in np.unique(passes["process"]).tolist():
            track = self._tracks.get(number) or _Track(self._capture.thread_reader(self._capture.processes[number]))
            own = join([track.passes, where(passes, passes["process"] == number)], passes.dtype)[-_PASSES_KEPT:]
            # The time for which it stood still, or for which the probe was out, was no step.
            after_ns = chunk.start_ns if track.is_stalled else track.blind_ns
            track.passes, track.is_stalled = where(own, own["time_ns"] >= min(after_ns, own["time_ns"][-1])), False
            if len(marks := step_marks(track.passes)) > _LEAST_STEPS:
                track.tid, track.step_ns = int(marks["tid"][0]), float(np.diff(marks["time_ns"]).mean())
            self._tracks[number] = track
        for number in chunk.ended:
            self._tracks.pop(number, None)
        for track in self._tracks.values():
            still_ns = chunk.end_ns - max(int(track.passes["time_ns"][-1]), track.blind_ns)
            track.is_stalled = bool(track.step_ns) and still_ns > max(self._stall_ns, _STEPS_TO_STALL * track.step_ns)

    def update(self) -> None:
        now_ns = time.monotonic_ns()
        for number, track in self._tracks.items():
            process = self._capture.processes[number]
            if process.is_paused(Pace.VARIABLE):
                track.blind_ns = now_ns
            if track.tid and not track.is_stalled and process.enabled_ns and now_ns >= track.look_ns:
                # At random, so that the looks do not fall in with the steps.
                track.look_ns = now_ns + round(random.expovariate(1) * self._look_period_ns)
                with survived("look at a job's thread", Exception):
                    self._look(track)

    def _look(self, track: _Track) -> None:
        for seen in track.reader.read(only=track.tid):
            # A thread that runs may be at any of a million addresses, and each would be kept. Its callers are few.
            if not seen.wait:
                del seen.native.frames[:1]
            track.looks.append((self._capture.stacks.merged(seen.stack), seen.state))

    @property
    def stalled(self) -> list[Traced]:
        return [self._capture.processes[number] for number, track in self._tracks.items() if track.is_stalled]

    def by_job(self) -> dict[Job, Stepping]:
        definitions, found = self._capture.definitions, {}
        for number, track in self._tracks.items():
            if track.step_ns:
                counts = Counter(activity_of(definitions, stack, state) for stack, state in track.looks)
                shares = {each: counts[each] / counts.total() for each in _PARTS if counts.total() >= _LEAST_LOOKS}
                found[Job.of(definitions.processes[number])] = Stepping(track.step_ns / 1e9, shares, track.is_stalled)
        return found
