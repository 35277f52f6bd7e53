"""The governor, over a stand-in for the kernel's meter and for a process's links."""

import errno
import os
import time
from types import SimpleNamespace

import numpy as np
import pytest

from probes.layouts import METER
from tracer.capture.processes.governor import Governor
from tracer.model.codes import WindowState

MINUTE_NS = 60_000_000_000


class Meters(dict):
    set = dict.__setitem__

    def close_window(self):
        ((key, value),) = self.items()
        meter = np.frombuffer(value, METER).copy()
        meter["closed_ns"] = time.monotonic_ns()
        self[key] = meter.tobytes()


class Process:
    number, is_single_stepped, reading_cost_ns, windows_opened = 1, False, 0, 0
    live = SimpleNamespace(pid=os.getpid())
    is_linked, error = True, None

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
