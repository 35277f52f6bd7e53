"""`--budget`: keeps each process's probes attached for as long as it can afford them, in windows at random times."""

import contextlib
import random
import struct
import time
from collections.abc import Callable
from concurrent.futures import Future

import numpy as np

from probes.layouts import METER
from tracer.capture.attachment import Attachment
from tracer.capture.kernel import Map
from tracer.model import tables
from tracer.model.tables import WINDOW, Table, join, where

# Of the budget. The rest is a margin for what is not measured.
PROBES_SHARE, READING_SHARE = 0.7, 0.2
# Of the time for which we read a process's memory, the most that it was seen to lose.
READING_COST = 0.2
_FIRST_CREDIT_NS = 1_000_000_000
_MEAN_REST_NS = 2_500_000_000
_SINGLE_STEP_COST = 5


class Governor:
    """One process's. All of its threads spend from one account, so that none can be slowed by more."""

    def __init__(self, meters: Map, attachment: Attachment, budget: float, trap_ns: int, forget: Callable[[], None]):
        self._meters = meters
        self._attachment = attachment
        self._key = struct.pack("I", attachment.number)
        self._forget_code = forget
        self._trap_ns = trap_ns * (1 if all(p.emulated for p in attachment.image.c10.probes) else _SINGLE_STEP_COST)
        self._scale = round(1 / (budget * PROBES_SHARE))
        self._closing: list[Future[int]] | None = None  # None while the probes are attached.
        self._is_deaf = False  # To the freeing of code.
        self._rest_ns = self._other_ns = self._resting_spent_ns = 0
        self._told = np.zeros((), METER)
        self._stretch_ns: int | None = None  # Where the next row begins; None once the close has been told.
        self.opens_ns: int | None = None
        self._open(time.monotonic_ns() - _FIRST_CREDIT_NS)

    def _read(self) -> Table:
        return np.frombuffer(self._meters.get(self._key) or bytes(METER.itemsize), METER).reshape(()).copy()

    def _open(self, credit_from_ns: int) -> None:
        self._told = np.array((self._trap_ns, self._scale, credit_from_ns, 0, 0, 0), METER)
        self._closing, self.opens_ns, self._stretch_ns = None, None, time.monotonic_ns()
        self._meters.set(self._key, self._told.tobytes())

    def charge(self, nanoseconds: int) -> None:
        """For what is paced on a share of its own."""
        self._other_ns += nanoseconds

    def pause(self) -> None:
        if self._closing is None and self._read()["closed_ns"]:
            self._closing = self._attachment.unlink_frequent(self._is_deaf)
            self._rest_ns, self._resting_spent_ns = round(_MEAN_REST_NS * random.uniform(0.5, 1.5)), -1

    def _paid_up_ns(self, meter: Table) -> int:
        return int(meter["credit_from_ns"]) + int(meter["spent_ns"]) * self._scale

    def resume_if_due(self) -> bool:
        """Only once the close has been recorded, so that no batch of events spans a gap."""
        if self._closing is None or self._stretch_ns is not None or not all(each.done() for each in self._closing):
            return False
        meter, now = self._read(), time.monotonic_ns()
        self._resting_spent_ns = int(meter["spent_ns"]) if self._resting_spent_ns < 0 else self._resting_spent_ns
        if not self._is_deaf and (int(meter["spent_ns"]) - self._resting_spent_ns) * self._scale > _MEAN_REST_NS / 4:
            self._is_deaf = True
            self._closing += self._attachment.unlink_frequent(code_free_too=True)
        self.opens_ns = self._paid_up_ns(meter) + self._rest_ns
        if now < self.opens_ns:
            return False
        began = time.thread_time_ns()
        self._attachment.link_frequent()
        if self._is_deaf:
            self._forget_code()
            self._attachment.enable()
        links_ns, meter = time.thread_time_ns() - began + sum(each.result() for each in self._closing), self._read()
        self._other_ns += links_ns + int(meter["spent_ns"]) - int(self._told["spent_ns"])
        self._open(self._paid_up_ns(meter) + links_ns * self._scale)
        return True

    def stretch(self, now_ns: int) -> Table:
        """The row for the time since the last one, if the window was open."""
        self.pause()
        meter = self._read()
        if self._stretch_ns is None or self._stretch_ns > now_ns:
            return tables.empty(WINDOW)
        closes = 0 < int(meter["closed_ns"]) <= now_ns
        spent_ns, hits = (int(meter[name]) - int(self._told[name]) for name in ("spent_ns", "hits"))
        end_ns = max(self._stretch_ns, int(meter["closed_ns"])) if closes else now_ns
        # What was spent after the close slowed the process, but not the work that was seen.
        allowed_ns = (end_ns - int(meter["credit_from_ns"])) // self._scale - int(self._told["spent_ns"])
        hit_ns = max(0, min(spent_ns, allowed_ns)) if closes else spent_ns
        row = (self._stretch_ns, end_ns, spent_ns + self._other_ns, hit_ns, hits, self._attachment.number, closes)
        self._told, self._other_ns, self._stretch_ns = meter, 0, None if closes else end_ns
        return np.array([row], WINDOW)

    def close(self) -> None:
        self._meters.delete(self._key)


class Budget:
    def __init__(self, meters: Map, budget: float, trap_ns: int) -> None:
        self._meters = meters
        self._budget = budget
        self._trap_ns = trap_ns
        self._waiting = tables.empty(WINDOW)
        self.governors: dict[int, Governor] = {}

    def govern(self, attachment: Attachment, forget_code: Callable[[], None]) -> None:
        self.governors[attachment.number] = Governor(self._meters, attachment, self._budget, self._trap_ns, forget_code)

    def release(self, number: int, time_ns: int) -> None:
        if governor := self.governors.pop(number, None):
            self._waiting = join([self._waiting, governor.stretch(time_ns)], WINDOW)
            governor.close()

    def resume(self) -> list[int]:
        """Gives the processes whose windows have just opened."""
        opened = []
        for number, governor in self.governors.items():
            # The process has gone, and the notice of that is on its way.
            with contextlib.suppress(ProcessLookupError):
                opened += [number] * governor.resume_if_due()
        return opened

    def read_meters(self, now_ns: int) -> None:
        self._waiting = join([self._waiting, *(each.stretch(now_ns) for each in self.governors.values())], WINDOW)

    def take(self, horizon_ns: int) -> Table:
        due = self._waiting["end_ns"] <= horizon_ns
        taken, self._waiting = where(self._waiting, due).copy(), where(self._waiting, ~due)
        return taken
