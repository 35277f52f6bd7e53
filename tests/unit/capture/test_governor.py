"""The governor, over a stand-in for the kernel's meter and for a process's links."""

import errno
import os
import time
from types import SimpleNamespace

import numpy as np
import pytest
from saved_rings import DictMap

from probes.layouts import METER
from tracer.capture.processes.governor import Governor
from tracer.model.codes import WindowState

SECOND_NS = 1_000_000_000
MINUTE_NS = 60 * SECOND_NS


class Meters(DictMap):
    def meter(self):
        return np.frombuffer(*self.values(), METER)[0]

    def spend(self, cost_ns):
        ((key, value),) = self.items()
        meter = np.frombuffer(value, METER).copy()
        meter["spent_ns"] += cost_ns
        self[key] = meter.tobytes()

    def close_window(self, spent_ns=0):
        ((key, value),) = self.items()
        meter = np.frombuffer(value, METER).copy()
        meter["closed_ns"], meter["spent_ns"] = time.monotonic_ns(), spent_ns
        self[key] = meter.tobytes()


class Process:
    number, is_single_stepped, reading_cost_ns, windows_opened = 1, False, 0, 0
    live = SimpleNamespace(pid=os.getpid())
    is_linked, wants_heap, error = True, False, None

    def pause(self, *_):
        self.is_linked = False
        return []

    def resume(self):
        # Some links are made before one fails.
        self.is_linked = True
        if self.error:
            raise OSError(self.error, os.strerror(self.error))


@pytest.mark.parametrize("error", [errno.EMFILE, errno.ENOMEM])
def test_a_window_that_cannot_be_opened_is_a_longer_rest(monkeypatch, error):
    now_ns = MINUTE_NS
    monkeypatch.setattr(time, "monotonic_ns", lambda: now_ns)
    meters, process = Meters(), Process()
    governor = Governor(meters, process, 0.01, 1000, lambda: None)
    meters.close_window()
    governor.take_rows(now_ns)

    process.error, now_ns = error, now_ns + MINUTE_NS
    governor.resume_if_due()
    assert (process.is_linked, process.windows_opened) == (False, 0)
    assert governor.opens_ns > now_ns
    assert governor.take_rows(now_ns)["stretch"].tolist() == [WindowState.RESTING]

    process.error, now_ns = None, now_ns + MINUTE_NS
    governor.resume_if_due()
    assert (process.is_linked, process.windows_opened) == (True, 1)


@pytest.mark.parametrize(("ran_ns", "trap_ns"), [(15_000_000, 1000), (90_000_000, 4000), (200_000_000, 4000)])
def test_a_trap_is_not_taken_to_cost_more_than_the_process_ran(monkeypatch, ran_ns, trap_ns):
    now_ns = cpu_ns = MINUTE_NS
    monkeypatch.setattr(time, "monotonic_ns", lambda: now_ns)
    monkeypatch.setattr(time, "clock_gettime_ns", lambda _: cpu_ns)
    meters = Meters()
    governor = Governor(meters, Process(), 0.01, 4000, lambda: None)
    meters.close_window(spent_ns=100_000_000)
    cpu_ns += ran_ns
    governor.take_rows(now_ns)
    now_ns += MINUTE_NS
    governor.resume_if_due()
    assert meters.meter()["trap_ns"] == trap_ns


@pytest.mark.parametrize(
    ("wants_heap", "cost", "stays_linked"), [(False, 0.006, True), (True, 0.002, True), (True, 0.006, False)]
)
def test_the_probes_have_a_smaller_share_of_the_budget_once_the_heap_is_followed(
    monkeypatch, wants_heap, cost, stays_linked
):
    now_ns = MINUTE_NS
    monkeypatch.setattr(time, "monotonic_ns", lambda: now_ns)
    meters, process = Meters(), Process()
    governor = Governor(meters, process, 0.01, 1000, lambda: None)
    process.wants_heap, stretches = wants_heap, []
    for _ in range(10):
        now_ns += SECOND_NS
        meters.spend(round(cost * SECOND_NS))
        stretches += governor.take_rows(now_ns)["stretch"].tolist()
    assert process.is_linked == stays_linked == (WindowState.CLOSING not in stretches)
