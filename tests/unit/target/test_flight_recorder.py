"""The reader of Flight Recorders, on made-up memory: whatever is there, it gives entries or refuses."""

import random
import struct
import time

import pytest

from symbolizer.memory import Unreadable
from tracer.target.pytorch.flight_recorder import read_recorder

BASE, RING, ENTRY = 1 << 20, 256, 496
NEXT_INDEX = 80  # The offset of the field that says which entry of the ring is written next.


def memory(total, most, done):
    """Lays out a recorder as PyTorch 2.13 does, after `total` all-reduces of which `done` have finished."""
    count = min(total, most)
    data = bytearray(RING + count * ENTRY)
    end = BASE + len(data)
    struct.pack_into("Q40x6Q", data, 0, 1, BASE + RING, end, end, most, total % most, total)
    for number in range(total - count + 1, total + 1):
        at = RING + (number - 1) % most * ENTRY
        struct.pack_into("QQ16sQ16xQQ16s", data, at + 40, BASE, 1, b"0", number, BASE, 15, b"gloo:all_reduce")
        struct.pack_into("q", data, at + 160, time.time_ns())
        struct.pack_into("QIIq", data, at + 224, BASE + at + 240, 1, 4, 2)
        struct.pack_into("QIIqq", data, at + 368, BASE + at + 384, 2, 8, 3, 5)
        data[at + ENTRY - 8] = number <= done
    return data


def reader(data):
    def read(address, size):
        if not BASE <= address <= BASE + len(data) - size:
            raise Unreadable
        return bytes(data[address - BASE :][:size])

    return read


@pytest.mark.parametrize(("total", "done"), [(1, 0), (40, 40), (121, 120), (121, 90)])
def test_the_last_entries_and_the_first_unfinished_one_are_read(total, done):
    ((group, collectives),) = read_recorder(reader(memory(total, 40, done)), BASE)
    expected = sorted({*range(max(1, total - 15), total + 1), min(done + 1, total)})
    assert group == "0"
    assert [(each.number, each.is_done) for each in collectives] == [(each, each <= done) for each in expected]
    assert {(each.name, each.sizes) for each in collectives} == {("all_reduce", (3, 5))}


def test_a_ring_that_is_not_full_may_have_no_next_index_yet():
    data = memory(7, 40, 6)
    struct.pack_into("Q", data, NEXT_INDEX, 0)
    ((_, collectives),) = read_recorder(reader(data), BASE)
    assert [each.number for each in collectives] == list(range(1, 8))


def test_damage_is_refused_or_gives_entries_within_bounds():
    refusals = 0
    for chance in map(random.Random, range(300)):
        data = memory(5, 3, 4)
        for _ in range(20):
            data[chance.randrange(len(data))] = chance.choice([0, 255, chance.randrange(256)])
        try:
            assert all(len(each) <= 3 for _, each in read_recorder(reader(data), BASE))
        except Unreadable:
            refusals += 1
    assert 0 < refusals < 300
