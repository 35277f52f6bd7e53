"""Records a job for `explain`, or reads it where it cannot be recorded."""

import contextlib
import signal
import time
from collections.abc import Callable, Sequence

from tracer.capture.options import DEFAULT_HERTZ, Options
from tracer.capture.processes.launch import sudo_caller
from tracer.capture.recorder import Recorder
from tracer.cli.explaining.examiner import HUNG_SECONDS, LONGEST_SECONDS, LOOKS, Examiner, look_at
from tracer.cli.explaining.without_probes import pause_until, take_readings
from tracer.cli.oom import offer_to_the_oom_killer
from tracer.cli.recording import Console, run_recorded
from tracer.cli.signals import Signals
from tracer.failures import Failure
from tracer.reports.commands.explain_unrecorded import UnrecordedReport
from tracer.reports.findings.scene import Scene
from tracer.store.output import Output
from tracer.target.process.access import as_root, can_record, require_root
from tracer.target.process.live import LiveProcess

# Of the 10% that it may cost, the rest is for the clock's samples, for reading the job's memory, and for a margin.
BUDGET = 0.05
# The examiner ends the recording. This is only in case judging takes far too long.
_GRACE_SECONDS = 60


def options_for(duration: float | None, is_launched: bool, heap: bool) -> Options:
    longest = None if is_launched and not duration else (duration or LONGEST_SECONDS) + _GRACE_SECONDS
    return Options(
        longest, names=True, budget=BUDGET, is_brief=True, heap_on_demand=heap, cpu_hertz=DEFAULT_HERTZ, wall=True
    )


class Explainer:
    """`answer` reports on the finished trace, and is given the examiner's `scene` and `decided_ns`."""

    def __init__(
        self, path: str, duration: float | None, heap: bool, answer: Callable[[Scene | None, int | None], None]
    ) -> None:
        self._path, self._duration, self._heap, self._answer = path, duration, heap, answer
        self._signals, self._console = Signals(), Console()

    def _record(self, recorder: Recorder, process: LiveProcess, is_launched: bool) -> None:
        with contextlib.closing(Examiner(recorder, self._path, self._duration, self._console.say)) as examiner:
            examiner.begin(process, is_launched)
            recorder.add_limit(examiner)
            recorder.record(process, is_launched, lambda: len(self._signals.received))
        self._console.status("")
        if not is_launched:
            # The trace is whole by now, so Ctrl-C need not wait for the answer.
            signal.signal(signal.SIGINT, signal.default_int_handler)
        if recorder.was_moved:
            raise Failure(f"{self._path} was renamed meanwhile", "Run `tensorsnoop explain -i` on its new name.")
        self._answer(examiner.scene, examiner.decided_ns)

    def run(self, command: Sequence[str]) -> None:
        require_root()
        options = options_for(self._duration, True, self._heap)
        recorder = Recorder(Output(self._path, sudo_caller()), options, self._console)
        run_recorded(command, lambda child: self._record(recorder, child, True), self._signals, self._console)

    def attach(self, pid: int) -> UnrecordedReport | None:
        """Returns a report only if the job could not be recorded."""
        offer_to_the_oom_killer()
        root = LiveProcess.named_by_user(pid)
        if not can_record():
            return self._read(root, Failure("recording needs root", as_root()))
        output = Output(self._path, sudo_caller())
        try:
            recorder = Recorder(output, options_for(self._duration, False, self._heap), self._console)
        except Failure as obstacle:
            return self._read(root, obstacle)
        self._record(recorder, root, False)
        return None

    def _read(self, root: LiveProcess, obstacle: Failure) -> UnrecordedReport:
        scene, seconds = look_at(root), self._duration or LOOKS[0]

        def should_stop() -> bool:
            return bool(self._signals.received)

        if scene.findings:
            self._console.say(f"the job seems to hang, so it is looked at again in {HUNG_SECONDS:g} s")
            if pause_until(time.monotonic() + HUNG_SECONDS, should_stop):
                scene = look_at(root)
        if scene.findings:
            return UnrecordedReport(root.pid, scene, [], obstacle)
        self._console.say(f"{obstacle.cause}, so the job's memory is read for {seconds:g} s instead")
        taken = take_readings(root, seconds, should_stop)
        return UnrecordedReport(root.pid, scene, taken, obstacle)
