"""Compares the bookkeeping of anonymous mappings with a model that has one entry for each page."""

import mmap
import random
from types import SimpleNamespace

import pytest

from tracer.capture.heap.mappings import Mappings
from tracer.model.definitions import Definitions, Stack

PAGE, PAGES, STEPS = mmap.PAGESIZE, 200, 60


class Pieces(set):
    def begin(self, piece):
        self.add(piece)
        return piece

    def end(self, piece):
        self.discard(piece)


def all_resident():
    pages = SimpleNamespace(residency=SimpleNamespace(spans=lambda start, end: [(start, end)]))
    return SimpleNamespace(pages=pages, definitions=Definitions(stacks=[Stack()] * STEPS), bytes_inside=lambda *_: 0)


@pytest.mark.parametrize("seed", range(30))
def test_each_stack_has_the_pages_that_are_left_of_its_mappings(seed):
    chance, pieces, owners = random.Random(seed), Pieces(), {}
    mappings, reading = Mappings(pieces, ()), all_resident()
    for stack in range(STEPS):
        first, count = chance.randrange(1, PAGES), chance.randint(1, 40)
        size = count * PAGE - chance.randrange(PAGE)
        if chance.random() < 0.6:
            mappings.mapped(first * PAGE, size, mmap.MAP_SHARED, stack, 1, 0)
            owners |= dict.fromkeys(range(first, first + count), stack)
        else:
            mappings.unmapped(first * PAGE, size)
            owners = {page: owner for page, owner in owners.items() if not first <= page < first + count}
        mappings.check(10**9 << stack, reading)
        for each in range(stack + 1):
            found = sum(piece.bytes for piece in pieces if piece.stack == each)
            assert found == PAGE * list(owners.values()).count(each)
