"""Scans a process's Python objects in the background, as often as the budget allows and the growth is worth."""

import queue
import threading
import time

from tracer.capture.processes.governor import READING_COST
from tracer.capture.processes.traced import Traced
from tracer.failures import NotRead, explain
from tracer.target.heap.growth import Round
from tracer.target.heap.helper import HeapHelper
from tracer.target.process.interpreter import Interpreter

_SHORTEST_PERIOD, _LONGEST_PERIOD = 0.5, 4.0
_MOST_OF_A_CORE = 0.5
_NOTABLE_BYTES = 64 << 10
# However many processes there are, their scans together take no more than that part of one core.
_turn = threading.Lock()


class PythonScans(threading.Thread):
    def __init__(self, helper: HeapHelper, process: Traced, python: Interpreter, share: float) -> None:
        super().__init__(name="python-heap", daemon=True)
        self._helper, self._python, self._share = helper, python, share
        self._process, self._number = process.live.copy(), process.number
        self.rounds = queue.SimpleQueue[tuple[Round, int]]()  # Each with what it cost the process.
        self.stopping = threading.Event()
        self.problem: str | None = None  # Why the scans have ended.

    def _run(self) -> None:
        period, level = _SHORTEST_PERIOD, 0
        while True:
            with _turn:
                if self.stopping.is_set():
                    return
                began = time.monotonic()
                found, reading_ns, work = self._helper.scan(self._process, self._python, self._number)
                self.rounds.put((found, cost_ns := round(reading_ns * READING_COST)))
                self.stopping.wait(began + work / _MOST_OF_A_CORE - time.monotonic())
            gained = sum(each.bytes_by_type.total() for each in found.gains.values())
            is_growing = max(gained, found.bytes - level) >= _NOTABLE_BYTES
            period, level = _SHORTEST_PERIOD if is_growing else min(_LONGEST_PERIOD, 1.3 * period), found.bytes
            self.stopping.wait(began + max(period, cost_ns / 1e9 / self._share) - time.monotonic())

    def run(self) -> None:
        try:
            self._run()
        except (NotRead, OSError) as error:
            if self._process.has_memory and not self.stopping.is_set():
                self.problem = explain(error)
        finally:
            self._process.close()
