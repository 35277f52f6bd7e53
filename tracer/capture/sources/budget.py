"""`--budget` gives each process a governor, and writes the windows in which its probes were attached."""

import functools
import time

import numpy as np

from probes import layouts
from probes.layouts import Detail
from tracer.capture.bpf.calibration import trap_ns
from tracer.capture.options import Options
from tracer.capture.processes.governor import Governor
from tracer.capture.processes.traced import Pace, Traced
from tracer.capture.sources.base import Capture, EventBatch, Source
from tracer.failures import survived
from tracer.model.codes import WindowState
from tracer.model.schema import WINDOW
from tracer.model.tables import empty, join

_FIRST_WINDOW_SECONDS = 0.1


class Budget(Source):
    def __init__(self, capture: Capture) -> None:
        super().__init__(capture)
        self._trap_ns = trap_ns(capture.programs)
        self._governors: dict[int, Governor] = {}
        self._unwritten = empty(WINDOW)
        self._wait_until = 0.0
        capture.on(Detail.WINDOW_END, self._pause)

    @staticmethod
    def is_wanted(options: Options) -> bool:
        return options.budget > 0

    def prepare(self, process: Traced) -> None:
        process.settings["metered"] = True
        meters, budget = self.capture.programs.maps["meters"], self.capture.options.budget
        forget_code = functools.partial(self._forget_code, process)
        self._governors[process.number] = Governor(meters, process, budget, self._trap_ns, forget_code)

    def begin(self, process: Traced) -> None:
        """The very first stack takes a fifth of a second to decode, and a busy process's window is over much sooner."""
        governor = self._governors[process.number]
        self._wait_until = self._wait_until or time.monotonic() + _FIRST_WINDOW_SECONDS
        while time.monotonic() < self._wait_until and not process.is_paused(Pace.FREQUENT):
            time.sleep(0.001)
            governor.pause()

    def _forget_code(self, process: Traced) -> None:
        self.capture.stacks.forget_code(process.number)
        self.capture.renew_stacks(process)

    def end(self, process: Traced, time_ns: int) -> None:
        governor = self._governors.pop(process.number)
        self._unwritten = join([self._unwritten, governor.take_rows(time_ns)], WINDOW)
        governor.close()

    def before_details(self) -> None:
        """Every hit after a window has closed is a debt, so the probes go out ahead of the notice's turn."""
        for governor in self._governors.values():
            governor.pause()

    def _pause(self, record: bytes) -> None:
        if governor := self._governors.get(int(np.frombuffer(record, layouts.LIFECYCLE_RECORD, 1)["value"][0])):
            governor.pause()

    def poll(self) -> int | None:
        for number, governor in self._governors.items():
            # A close is written first, so that no batch of events spans a gap.
            if number not in self._unwritten["process"]:
                with survived("open a window in a process that has gone", ProcessLookupError):
                    governor.resume_if_due()
        now = time.monotonic_ns()
        return min((due for each in self._governors.values() if (due := each.opens_ns or 0) > now), default=None)

    def before_drain(self) -> None:
        now_ns = time.monotonic_ns()
        self._unwritten = join([self._unwritten, *(g.take_rows(now_ns) for g in self._governors.values())], WINDOW)

    def consume(self, batch: EventBatch) -> None:
        chunk, waiting = batch.chunk, self._unwritten
        due = (waiting["end_ns"] <= batch.horizon_ns) | np.isin(waiting["process"], list(chunk.ended))
        rows, self._unwritten = waiting[due], waiting[~due]
        rows["end_ns"] = np.clip(rows["end_ns"], chunk.start_ns + 1, chunk.end_ns)
        for at in np.flatnonzero(rows["stretch"] == WindowState.CLOSING).tolist():
            record = self.capture.definitions.processes[number := int(rows["process"][at])]
            # Another thread may have been in the middle of a hit.
            rows["end_ns"][at] = end_ns = max(int(rows["end_ns"][at]), record.last_allocation_ns or 0)
            chunk.add("endings", self.capture.blocks.close_window(number, end_ns))
        chunk.add("windows", rows, start_ns=np.minimum(rows["start_ns"], rows["end_ns"]))
