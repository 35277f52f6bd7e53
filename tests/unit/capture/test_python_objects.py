"""A container's gains wait for a watchpoint to name their line, and get a guess only once that has had its chance."""

import time
from collections import Counter
from types import SimpleNamespace

import pytest

from tracer.capture.heap.python_objects import LargeBlocks, PythonObjects
from tracer.target.heap.growth import Round
from tracer.target.heap.new_items import Gain
from tracer.target.objects.references import ITEMS_OFFSET

CONTAINER, STACK, SIZE = 0x1000, 7, 1 << 20


def rounds(count):
    for length in range(1, count + 1):
        gains = {CONTAINER: Gain(Counter(str=SIZE))}
        yield Round({CONTAINER: length}, gains, 0, Counter(), (0, time.monotonic_ns()))


def written_after(scans, length_now=0):
    pieces, process = [], SimpleNamespace(pid=1, threads=list, read=lambda *_: length_now.to_bytes(8, "little"))
    kept, large = SimpleNamespace(begin=pieces.append, end=pieces.remove), LargeBlocks(lambda _: False, lambda _: None)
    objects = PythonObjects(process, 0, kept, [], large)
    for each in scans:
        objects.add(each)
    return objects, pieces


def test_a_container_that_grows_with_no_hit_while_it_is_watched_gets_a_guess():
    _, pieces = written_after(rounds(5))
    assert [(each.bytes, each.is_guess) for each in pieces] == [(SIZE, True)] * 5


def test_scans_that_a_lagging_collector_takes_in_at_once_still_get_their_line():
    objects, pieces = written_after(list(rounds(5)))
    objects.resized(CONTAINER + ITEMS_OFFSET, 6, STACK, 1)
    objects.write()
    assert [(each.bytes, each.stack, each.is_guess) for each in pieces] == [(SIZE, STACK, False)] * 5


@pytest.mark.parametrize(("length", "left"), [(2, 2), (9, 10), (0, 10)], ids=["cleared", "popped", "being sorted"])
def test_gains_end_when_their_container_is_found_cleared_between_scans(length, left):
    objects, pieces = written_after(rounds(10), length)
    objects.check_lengths()
    assert len(pieces) == left
