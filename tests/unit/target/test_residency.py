"""The page map marks as swapped both the pages that are in swap and those that the kernel is moving."""

import contextlib
import os
import sys

import numpy as np
import pytest
from harness import TARGETS, Started

from tracer.target.process import residency
from tracer.target.process.live import LiveProcess
from tracer.target.process.residency import PAGE, PageMap

HERE, AWAY, GUARD, UNTOUCHED = 1 << 63, 1 << 62, 1 << 62 | 1 << 58, 0


def test_pages_that_the_kernel_keeps_moving_are_all_resident():
    target = Started([sys.executable, TARGETS / "moving_pages.py"])
    try:
        span = tuple(target.answer())
        with contextlib.closing(LiveProcess(target.pid)) as process, contextlib.closing(PageMap(process)) as pages:
            assert {tuple(pages.spans(*span)) for _ in range(2000)} == {(span,)}
            assert pages.problem is None
    finally:
        target.kill()


@pytest.mark.parametrize(
    ("readings", "swap", "expected", "words"),
    [
        ([[HERE, AWAY, AWAY], [AWAY, HERE, AWAY], [HERE, AWAY, HERE]], "0", [(0, 3)], None),
        ([[HERE, AWAY, HERE], [HERE, UNTOUCHED, HERE]], "0", [(0, 1), (2, 3)], None),
        ([[GUARD, HERE, HERE]], "4", [(1, 3)], None),
        ([[HERE, AWAY, HERE]], "4", [(0, 1), (2, 3)], "in swap"),
        ([[HERE, HERE, AWAY]], "0", [(0, 2)], "out of RAM"),
    ],
    ids=["moved", "unmapped meanwhile", "guard", "swapped", "never back"],
)
def test_only_a_page_that_stays_away_makes_a_reading_partial(monkeypatch, readings, swap, expected, words):
    left = iter(readings)
    monkeypatch.setattr(PageMap, "_entries", lambda *_: np.array(next(left, readings[-1]), np.uint64))
    monkeypatch.setattr(LiveProcess, "status", lambda *_: [swap, "kB"])
    if words == "out of RAM":
        monkeypatch.setattr(residency, "_MOVE_SECONDS", 0)
    with contextlib.closing(LiveProcess(os.getpid())) as process, contextlib.closing(PageMap(process)) as pages:
        assert [(start // PAGE, end // PAGE) for start, end in pages.spans(0, 3 * PAGE)] == expected
        if words:
            assert words in pages.problem
        else:
            assert pages.problem is None
