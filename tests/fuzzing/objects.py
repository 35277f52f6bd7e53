"""The object walker, over a real interpreter. An input replaces some of the words that the walker reads there."""

import atexit
import dataclasses
import functools
import os
import struct
import sys

import numpy as np
from harness import TARGETS, Started

from symbolizer.memory import word
from tracer.model.census import Hold
from tracer.target.objects.frames import running_frames
from tracer.target.objects.graph import Graph
from tracer.target.objects.search import Search
from tracer.target.objects.types import Types
from tracer.target.process.interpreter import find_interpreter
from tracer.target.process.live import LiveProcess
from tracer.target.process.memory_copy import MemoryCopy
from tracer.target.process.pages import Pages

_CHANGE = struct.Struct("<HBq")
_EXTREMES = [0, 1, -1, -8, 4097, 1 << 18, (1 << 28) - 1, 1 << 31, 1 << 55, (1 << 63) - 8, (1 << 63) - 1, -(1 << 63)]


class _Misread(LiveProcess):
    """Replaces words in the bytes that are read from a process. The process itself is never changed."""

    def __init__(self, pid):
        super().__init__(pid)
        self.changes = {}

    def read(self, address, size):
        data = bytearray(super().read(address, size))
        for at, value in self.changes.items():
            if address <= at <= address + size - 8:
                struct.pack_into("<Q", data, at - address, value % (1 << 64))
        return bytes(data)


class _Watched(MemoryCopy):
    def __init__(self, pages):
        super().__init__(pages)
        self.seen = set()

    def word(self, address):
        self.seen.add(address & ~7)
        return super().word(address)

    def words(self, addresses):
        self.seen.update((addresses & ~7).tolist())
        return super().words(addresses)

    def number(self, address, size):
        self.seen.add(address & ~7)
        return super().number(address, size)


class Subject:
    def __init__(self, target):
        target.out.until("READY")
        self.addresses = target.ask("addresses")
        self.process = _Misread(target.pid)
        self.pages = Pages(self.process)
        # The garbage collector's lists are left out, as they would bring in the whole interpreter.
        self.python = dataclasses.replace(find_interpreter(self.process, self.pages.mappings), gc_state=0)

    def walk(self, changes, memory=None):
        """Walks the objects with `changes`, a dict of words by address, and returns the path to each object."""
        self.process.changes = changes
        types = Types(MemoryCopy(self.pages) if memory is None else memory, self.python)
        list(running_frames(types))
        search = Search(Graph(types, [self.addresses["all"]]))
        search.module_scopes()
        search.add_roots([self.addresses["all"]], [search.root(Hold.PATH, "things")])
        reached = [search.run()]
        graph = search.graph
        referrer = np.full(len(graph.addresses), -1)
        referrer[graph.targets] = graph.sources
        search.allow_keys()
        reached.append(search.run())
        search.add_outside_roots(graph.held_from_outside(graph.counts))
        reached.append(search.run())
        search.add_cycle_roots(referrer)
        reached.append(search.run())
        return [str(search.path_to(number)) for number in np.concatenate(reached).tolist()]


@functools.cache
def _subject():
    target = Started([os.environ.get("TENSORSNOOP_TEST_PYTHON", sys.executable), TARGETS / "containers.py"])
    atexit.register(target.kill)
    subject = Subject(target)
    subject.walk({}, memory := _Watched(subject.pages))
    places = sorted(at for at in memory.seen if at > 0 and subject.pages.mapping_at(at))
    # The containers' own fields decide the most, and would otherwise be a few words among a thousand.
    places += 8 * [at for at in places if any(16 <= at - each < 56 for each in subject.addresses.values())]
    return subject, places, [word(subject.process.read, at) for at in places]


def seeds():
    return [b"".join(_CHANGE.pack(7919 * (8 * n + at) % 65536, at, n) for at in range(8)) for n in range(40)]


def check(data):
    (subject, places, values), changes = _subject(), {}
    for index, how, number in _CHANGE.iter_unpack(data[: len(data) - len(data) % _CHANGE.size]):
        at, other = index % len(places), number % len(places)
        choices = [number, _EXTREMES[number % len(_EXTREMES)], values[other], places[other], values[at] + number % 64]
        changes[places[at]] = choices[how % len(choices)]
    subject.walk(changes)
