"""The object walker neither crashes nor loops when it reads a wrong pointer from a running process."""

import pytest
from conftest import TARGET_PYTHON
from fuzzing.objects import Subject
from harness import TARGETS, Started

from tracer.target.objects.frames import frames_in_copy, running_frames
from tracer.target.objects.types import Types
from tracer.target.process.memory_copy import MemoryCopy

HIGHEST_WORD = (1 << 63) - 8
# These are offsets in CPython's dequeobject and in its blocks, which hold 64 items between two links.
OB_SIZE, LEFTBLOCK, RIGHTLINK = 16, 24, 8 + 8 * 64


@pytest.fixture(scope="module")
def subject():
    target = Started([TARGET_PYTHON, TARGETS / "containers.py"])
    yield Subject(target)
    target.kill()


def test_a_frame_whose_data_is_at_no_address_has_no_variables(subject):
    pointer = subject.addresses["frame"] + subject.python.layout.get("PyFrameObject.f_frame", 0)
    assert "things['frame']" in subject.walk({pointer: HIGHEST_WORD})


def test_a_listing_of_frames_that_failed_does_not_spoil_the_next_one(subject):
    subject.process.changes = {}
    whole = frames_in_copy(Types(MemoryCopy(subject.pages), subject.python))
    types = Types(MemoryCopy(subject.pages), subject.python)
    subject.process.changes = {subject.python.threads_head: 0}
    assert list(running_frames(types)) == []
    subject.process.changes = {}
    assert frames_in_copy(types) == whole != []


def test_a_deque_whose_block_is_at_no_address_has_no_items(subject):
    assert "things['deque']" in subject.walk({subject.addresses["deque"] + LEFTBLOCK: HIGHEST_WORD})


def test_a_deque_whose_blocks_form_a_ring_is_followed_once(subject):
    deque = subject.addresses["deque"]
    subject.process.changes = {}
    block = int.from_bytes(subject.process.read(deque + LEFTBLOCK, 8), "little")
    assert "things['deque'][*]" in subject.walk({deque + OB_SIZE: 1 << 40, block + RIGHTLINK: block})
