"""Links the probes of malloc for short windows, and works out how much of the job's work each window stands for."""

import contextlib
import itertools
import queue
import random
import struct
import threading
import time
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from probes.layouts import MALLOC_ACCOUNT, METER
from tracer.capture.bpf.programs import Programs
from tracer.capture.bpf.syscall import close_links
from tracer.capture.processes.traced import ProbeSet, Traced
from tracer.failures import survived

# What each part of a cycle may cost the process, and for how long it may last. Only frees are probed before and
# after the window: that starts it at a random place in the job's loop, and shows most short lives to their end.
_LEAD = (6_000_000, 0.05)
_WINDOW = (10_000_000, 0.4)
_TAIL = (11_000_000, 0.15)
_POLL_SECONDS = 0.001
_ENOUGH_FREES = 200
_MEMORY = 0.9  # What the pace of frees keeps of its past at each cycle.
# A window that saw next to nothing must not stand for more than this many like it.
_MOST_WEIGHT = 100_000


class Cycle(NamedTuple):
    window: int
    weight: float  # The job's work since the cycle before, as a multiple of what the window saw.
    end_ns: int
    cost_ns: int


class _Use(NamedTuple):
    time_ns: int
    spent_ns: int
    frees: int

    def since(self, earlier: "_Use") -> "_Use":
        return _Use(*(now - then for now, then in zip(self, earlier, strict=True)))

    @property
    def own_ns(self) -> int:
        """Gives the time that the process had for itself. Several threads may have paid at once."""
        return max(self.time_ns - self.spent_ns, self.time_ns // 20)


class MallocWindows(threading.Thread):
    """It has a thread, as the main loop can be held up for longer than a window may last."""

    def __init__(
        self, programs: Programs, process: Traced, returns: ProbeSet, frees: ProbeSet, trap_ns: int, share: float
    ) -> None:
        super().__init__(name="malloc", daemon=True)
        self._maps, self._process, self._returns, self._frees = programs.maps, process, returns, frees
        self._key, self._account = (struct.pack("I", process.number | bit) for bit in (0, MALLOC_ACCOUNT))
        self._trap_ns, self._share = trap_ns, share
        self.spare_share = 0.0  # What other parts of the recorder have left of their budgets.
        self._seen_frees = self._seen_ns = 0.0
        self.own_share = 1.0  # Of the process's time, the part that other probes leave to it.
        self.cycles = queue.SimpleQueue[Cycle]()
        self.stopping = threading.Event()

    def _read(self) -> _Use:
        meter = np.frombuffer(self._maps["meters"].get(self._account) or bytes(METER.itemsize), METER)[0]
        return _Use(time.monotonic_ns(), int(meter["spent_ns"]), int(meter["frees"]))

    def _wait(self, cost_ns: float, seconds: float) -> _Use:
        start, used = self._read(), _Use(0, 0, 0)
        while used.spent_ns < cost_ns and used.time_ns < 1e9 * seconds:
            # Even three threads that did nothing else could not spend the rest sooner.
            if self.stopping.wait(max(_POLL_SECONDS, (cost_ns - used.spent_ns) / 3e9)):
                break
            used = self._read().since(start)
        return used

    @contextlib.contextmanager
    def _linked(self, probes: ProbeSet, costs_ns: list[int]) -> Iterator[None]:
        began = time.thread_time_ns()
        links = self._process.new_links(probes)
        costs_ns.append(time.thread_time_ns() - began)
        try:
            yield
        finally:
            costs_ns += (each.result() for each in close_links(links))

    def _cycle(self, number: int, last: _Use) -> tuple[Cycle, _Use]:
        costs_ns: list[int] = []
        with self._linked(self._frees, costs_ns):
            chance = random.random()
            lead = self._wait(chance * _LEAD[0], chance * _LEAD[1])
            with self._linked(self._returns, costs_ns):
                self._maps["malloc_windows"].set(self._key, struct.pack("I", number))
                opened = self._read()
                self._wait(*_WINDOW)
                window = self._read().since(opened)
                self._maps["malloc_windows"].delete(self._key)
            tail = self._wait(*_TAIL)
        whole = (now := self._read()).since(last)
        self._seen_frees = _MEMORY * self._seen_frees + lead.frees + tail.frees
        self._seen_ns = _MEMORY * self._seen_ns + lead.own_ns + tail.own_ns
        seen_ns: float = window.own_ns
        if window.spent_ns >= _WINDOW[0] and min(window.frees, self._seen_frees) >= _ENOUGH_FREES:
            # Such a window was mostly the probes' own time, so its frees tell better how much work it saw.
            seen_ns = window.frees * self._seen_ns / self._seen_frees
        weight = min(_MOST_WEIGHT, whole.own_ns / max(1, seen_ns))
        return Cycle(number, weight, now.time_ns, whole.spent_ns + sum(costs_ns)), now

    def run(self) -> None:
        meter = np.zeros(1, METER)
        meter["trap_ns"] = self._trap_ns
        with survived("probe malloc in a process that has gone", OSError):
            self._maps["meters"].set(self._account, meter.tobytes())
            last = self._read()
            paid_up_ns = float(last.time_ns)
            for number in itertools.count(1):
                # The budget is earned before it is spent, so that it holds from the first second.
                paid_up_ns = max(paid_up_ns, time.monotonic_ns() - 1e9)
                share = self._share + self.spare_share
                ahead_ns = _WINDOW[0] / share * random.uniform(0.5, 1.5)
                if self.stopping.wait(max(0, paid_up_ns + ahead_ns - time.monotonic_ns()) / 1e9):
                    break
                cycle, last = self._cycle(number, last)
                self.cycles.put(cycle)
                paid_up_ns += cycle.cost_ns / (share * self.own_share)
        self._maps["meters"].delete(self._account)
        self._maps["malloc_windows"].delete(self._key)
