"""A container's gains wait for a watchpoint to name their line, and get a guess only once that has had its chance."""

import time
from collections import Counter
from types import SimpleNamespace

from tracer.capture.heap.python_objects import LargeBlocks, PythonObjects
from tracer.target.heap.growth import Round
from tracer.target.heap.new_items import Gain
from tracer.target.objects.references import ITEMS_OFFSET

CONTAINER, STACK, SIZE = 0x1000, 7, 1 << 20


def rounds(count):
    for length in range(1, count + 1):
        gains = {CONTAINER: Gain(Counter(str=SIZE))}
        yield Round({CONTAINER: length}, gains, 0, Counter(), (0, time.monotonic_ns()))


def written_after(scans):
    pieces, process = [], SimpleNamespace(pid=1, threads=list)
    kept, large = SimpleNamespace(begin=pieces.append), LargeBlocks(lambda _: False, lambda _: None)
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
