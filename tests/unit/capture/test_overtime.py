"""Work that goes on after the end of a recording."""

import threading

import pytest

from tracer.capture import overtime
from tracer.capture.overtime import Overtime, Work

WORK = Work("sorting", "2 processes")


def test_long_work_is_announced_once_shows_what_is_left_and_can_be_cut_short(monkeypatch):
    monkeypatch.setattr(overtime, "_QUIET_SECONDS", 0)
    said, shown, release = [], [], threading.Event()
    assert Overtime(said.append, shown.append, lambda: len(shown) == 2).run(WORK, release.wait) is None
    release.set()
    assert said == ["sorting; Ctrl-C cuts it short"]
    assert len(shown) == 2
    assert all(each.startswith("sorting: ") and each.endswith(" s, 2 processes to go") for each in shown)


def test_the_result_or_the_error_of_the_work_comes_back():
    patient = Overtime(print, print, lambda: False)
    assert patient.run(WORK, lambda: 7) == 7
    with pytest.raises(ZeroDivisionError):
        patient.run(WORK, lambda: 1 // 0)
