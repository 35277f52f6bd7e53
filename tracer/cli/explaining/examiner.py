"""Judges the trace of `explain` while it is written, to end it or to go deeper."""

import contextlib
import itertools
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor

from tracer.analysis.leaks.judge import Answer
from tracer.analysis.replay.view import View
from tracer.capture.recorder import Recorder
from tracer.capture.session import Sink
from tracer.capture.threads.watching import Watcher
from tracer.cli.explaining.deeper import heaps_to_follow, lacks_a_line
from tracer.failures import survived
from tracer.reports.commands.stacks import examine, is_settled
from tracer.reports.findings.assessment import Assessment
from tracer.reports.findings.scene import Scene
from tracer.reports.parts.answer import needed_seconds, reason_for
from tracer.store.sets.opening import open_traces
from tracer.target.process.live import LiveProcess

# The seconds at which an answer is sought.
LOOKS = (10, 15, 20, 30, 45, 60)
# A job that seems to hang is looked at again after this long, as a slow checkpoint looks the same.
HUNG_SECONDS = 5.0
# The seconds at which an answer is sought, counted from when the heap begins to be followed.
_HEAP_LOOKS = (10, 15, 20, 30)
LONGEST_SECONDS = LOOKS[-1] + _HEAP_LOOKS[-1]
# A recording that does not end with its answer is judged only at these, as each look reads all of the trace.
_PASSING_LOOKS = (10, 20, 40, 80, 160)
_STALL_SECONDS = 3.0
# The trace is written twice a second. One that is further behind the clock than this has a backlog to decode.
_USUAL_LAG_SECONDS = 1.5
# An answer that would take this many times the longest recording is not waited for.
_HOPELESS = 4
# Slowness may be the effect of a leak, but whoever has one finding need not wait as long for another.
_PATIENCE_WITH_A_FINDING = 30


def look_at(process: LiveProcess) -> Scene:
    with contextlib.closing(process.copy()) as own, Watcher([own]) as watcher:
        return examine(watcher.watch(is_settled))


class Examiner(Sink):
    """Judging takes a second or more, so it is done beside the main loop.

    A command that has no duration runs to its end, unless it hangs. A duration is never exceeded to decide a doubt.
    """

    def __init__(self, recorder: Recorder, path: str, duration: float | None, say: Callable[[str], None]) -> None:
        self._recorder, self._path, self._duration, self._say = recorder, path, duration, say
        self._thread = ThreadPoolExecutor(1, "examiner")
        self._pending: Future[Assessment | None] | None = None
        self._looks: Iterator[float] = iter(LOOKS)
        if duration:
            self._looks = iter([*(each for each in _PASSING_LOOKS if each + _HEAP_LOOKS[0] <= duration), duration])
        self._due = next(self._looks)
        self._runs_to_its_end = self._has_told_of_lag = False
        self._heap_from: float | None = None  # The second at which heaps began to be followed.
        self._root: LiveProcess | None = None
        self._allocations, self._allocated_at = 0, time.monotonic()
        self.scene: Scene | None = None
        self.decided_ns: int | None = None  # The end of the trace at the last look, if that had an answer on leaks.

    def begin(self, root: LiveProcess, is_launched: bool) -> None:
        self._root, self.scene = root.copy(), None if is_launched else look_at(root)
        if self._is_hung:
            self._due, self._looks = min(self._due, HUNG_SECONDS), itertools.chain([self._due], self._looks)
        elif is_launched and not self._duration:
            self._runs_to_its_end, self._looks = True, itertools.count(2 * LOOKS[0], LOOKS[0])

    @property
    def is_judging(self) -> bool:
        return self._pending is not None

    @property
    def _is_hung(self) -> bool:
        return bool(self.scene and self.scene.findings)

    @property
    def _ends_with_its_answer(self) -> bool:
        return not self._duration and not self._runs_to_its_end

    def _awaits_the_trace(self) -> bool:
        """Tells whether a look must wait, as a job would seem healthy in the little that has been written of it."""
        written = self._recorder.progress.seconds
        if self._is_hung or not self._ends_with_its_answer or written >= self._due - _USUAL_LAG_SECONDS:
            return False
        if not self._has_told_of_lag:
            self._has_told_of_lag = True
            self._say(f"going on, as only {written:.0f} s of the recording have been decoded; Ctrl-C answers now")
        return True

    def _judge(self, is_stalled: bool) -> Assessment | None:
        was_hung = self._is_hung
        if self._root and (is_stalled or was_hung or self.scene is None):
            with survived("look at a job that has gone", OSError):
                scene = look_at(self._root)
                self.scene = scene if scene.live or was_hung else self.scene
        if was_hung or self._is_hung:
            return None
        if self._runs_to_its_end and (self._heap_from or self._due not in _PASSING_LOOKS):
            return None
        with open_traces(self._path) as trace:
            return Assessment(View(trace))

    def _go_deeper(self, assessment: Assessment, seconds: float) -> bool:
        """Turns on what the evidence calls for. Tells whether heaps have just begun to be followed."""
        has_time = not self._duration or self._due + _HEAP_LOOKS[0] <= self._duration
        numbers = heaps_to_follow(assessment) if has_time and not self._heap_from else []
        if numbers:
            what = "the heap is followed" if self._recorder.can_follow_heaps else "Python's containers are compared"
            self._say(f"memory that is no tensor grows, so {what} from now on")
            self._heap_from = round(seconds)
            self._recorder.follow_heaps(numbers)
        # A job that has ended holds nothing.
        if not self._runs_to_its_end:
            has_leaks = bool(assessment.growth and assessment.growth.findings.leaks)
            self._recorder.watches_containers = bool(self._heap_from)
            self._recorder.finds_holders = has_leaks or bool(self._heap_from)
        return bool(numbers)

    def _reason_to_go_on(self, assessment: Assessment, due: float) -> str | None:
        if (leaks := assessment.growth) is None:
            return None
        has_time_for_heap = self._heap_from and due <= self._heap_from + _HEAP_LOOKS[-1]
        if has_time_for_heap and assessment.view.has_heap and lacks_a_line(leaks):
            return "the heap's growth has no line yet"
        needed = needed_seconds(leaks)
        if not needed or needed > _HOPELESS * LOOKS[-1] or (assessment.findings and due > _PATIENCE_WITH_A_FINDING):
            return None
        return reason_for(leaks, assessment.view.sites)

    def _plan_next_look(self, assessment: Assessment | None, seconds: float) -> bool:
        """Tells whether there is to be another look."""
        if self._is_hung:
            return False
        went_deeper = assessment is not None and self._go_deeper(assessment, seconds)
        if went_deeper and self._ends_with_its_answer:
            heap_looks = [round(seconds) + each for each in _HEAP_LOOKS]
            self._looks = iter([*heap_looks, *(each for each in LOOKS if each > heap_looks[-1])])
        if (due := next((each for each in self._looks if each > seconds + 1), None)) is None:
            return False
        self._due = due
        if assessment is None or went_deeper or not self._ends_with_its_answer:
            return True
        if reason := self._reason_to_go_on(assessment, due):
            self._say(f"going on to {due:.0f} s, as {reason}; Ctrl-C answers now")
        return reason is not None

    def update(self) -> str | None:
        now, ready_at = time.monotonic(), self._recorder.ready_at
        if (count := self._recorder.progress.rows["allocations"]) != self._allocations:
            self._allocations, self._allocated_at = count, now
        if ready_at is None or now < ready_at + self._due:
            return None
        if self._pending is None:
            if not self._awaits_the_trace():
                self._pending = self._thread.submit(self._judge, now - self._allocated_at > _STALL_SECONDS)
        elif self._pending.done():
            judged, self._pending = self._pending.result(), None
            if not self._plan_next_look(judged, now - ready_at):
                if judged and judged.growth and judged.growth.answer is not Answer.UNDECIDED:
                    self.decided_ns = judged.view.end_ns
                return "answer"
        return None

    def close(self) -> None:
        self._thread.shutdown()
        if self._root:
            self._root.close()
