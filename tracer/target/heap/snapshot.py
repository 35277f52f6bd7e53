"""Gives each Python object to the shortest path that leads to it, and sums the bytes that each one retains."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from symbolizer.memory import Unreadable
from tracer.failures import Failure
from tracer.model.storages import OwnershipTest, owns_all
from tracer.model.tables import Integers, Mask
from tracer.target.objects.frames import Variables, frames_in_copy
from tracer.target.objects.graph import CHANGED, Graph
from tracer.target.objects.labels import GLOBALS
from tracer.target.objects.roots import NamedRoots
from tracer.target.objects.search import Search
from tracer.target.objects.sizes import ARRAY_DATA, Sizes
from tracer.target.objects.types import Type, Types
from tracer.target.process.interpreter import UnknownPython, find_interpreter
from tracer.target.process.live import LiveProcess
from tracer.target.process.memory_copy import MemoryCopy
from tracer.target.process.pages import Pages
from tracer.target.pytorch.census import Inventory

NO_ITEMS = -1
_LARGE_BYTES = 64 << 10


class Tree(NamedTuple):
    """Holds what is compared between two moments. The arrays have an entry for each object, by rising address."""

    times_ns: Integers
    addresses: Integers
    types: Integers
    slots: Integers  # Where its holder refers to it.
    items: Integers
    retained: Integers
    is_root: Mask
    is_native: Mask  # No Python object leads to it, and native code holds it.


class Snapshot:
    def __init__(self, types: Types, inventory: Inventory) -> None:
        self._types, memory = types, types.memory
        frames = frames_in_copy(types)
        values = [value for frame in frames for value in self._values_in(frame)]
        self.graph = graph = Graph(types, [*values, *(frame.globals for frame in frames)], has_leaves=True)
        self._search = Search(graph)
        levels = self._search_from_names(frames)
        is_native = graph.held_from_outside(graph.counts) & ~self._search.is_reached()
        self._search.add_outside_roots(is_native)
        levels += self._search.levels()
        self._levels = levels
        self.order = np.concatenate(levels)  # Each object comes after its holder.
        self.holders, slots = self._search.slots_to(np.arange(len(graph.addresses)))
        slots[self.holders < 0] = 0
        self.own, self.array_data = self._own_sizes(slots)
        self._add_storages(inventory)
        retained = self.summed_upwards(self.own)
        times_ns, items = memory.copied_ns(graph.addresses), np.full(len(graph.addresses), NO_ITEMS)
        containers, lengths, read_ns = graph.lengths()
        items[containers], times_ns[containers] = lengths, read_ns
        kinds = np.array([each.address for each in graph.kinds])[graph.kind_of]
        self.tree = Tree(times_ns, graph.addresses, kinds, slots, items, retained, self.holders < 0, is_native)
        # Objects come and go in every step, and those few weigh nothing.
        self.warnings = [each for each in graph.warnings + self._search.warnings if each != CHANGED]

    def _values_in(self, frame: Variables) -> list[int]:
        return [self._types.memory.word(slot) & ~1 for slot in frame.named_slots]

    def _search_from_names(self, frames: list[Variables]) -> list[Integers]:
        """Returns the objects that variables lead to, by level. The program's own come before its libraries'."""
        search, roots = self._search, NamedRoots(self._search)
        search.allow_keys()
        roots.reserve_globals()
        levels: list[Integers] = []
        for own in (True, False):
            roots.add_globals(own)
            levels += search.levels()
            for frame in frames:
                if roots.is_own(frame) == own:
                    search.add_roots(self._values_in(frame), roots.paths_of(frame))
            levels += search.levels()
        return levels

    def summed_upwards(self, sizes: Integers) -> Integers:
        """Returns each object's entry in `sizes` plus the entries of all that it holds."""
        sums = sizes.copy()
        for level in reversed(self._levels):
            held = level[self.holders[level] >= 0]
            np.add.at(sums, self.holders[held], sums[held])
        return sums

    def _own_sizes(self, slots: Integers) -> tuple[Integers, Integers]:
        """Returns each object's bytes, and the address of the data that it owns if it is an array."""
        graph, sizes = self.graph, Sizes(self._types)
        own, data = np.zeros((2, len(graph.addresses)), np.int64)
        order = np.argsort(graph.kind_of, kind="stable")
        for numbers in np.split(order, np.flatnonzero(np.diff(graph.kind_of[order])) + 1):
            if graph.kind_of[numbers[0]] >= 0:
                kind, objects = graph.kind(numbers[0]), graph.addresses[numbers]
                own[numbers], owns_data = sizes.whole(kind, objects), sizes.array_data(kind, objects) > 0
                data[numbers[owns_data]] = self._types.memory.words(objects[owns_data] + ARRAY_DATA)
                if len(large := numbers[own[numbers] >= _LARGE_BYTES]):
                    own[large] = np.minimum(own[large], self._sizes_now(kind, graph.addresses[large], slots[large]))
        return own, data

    def _sizes_now(self, kind: Type, objects: Integers, slots: Integers) -> Integers:
        """Measures objects again in the process, as one that came or went during the copy may seem to have any size.

        If the value that its slot has now is larger, that counts in its place.
        """
        memory = MemoryCopy(self._types.memory.pages)
        sizes = Sizes(Types(memory, self._types.python))
        return np.maximum(sizes.believable(kind, objects), sizes.believable(kind, memory.words(slots) & ~1))

    def _add_storages(self, inventory: Inventory) -> None:
        """Adds each storage's bytes to the first of its tensors, unless they are the data of a NumPy array."""
        numbers = self.graph.index(inventory.tensors.rows["python"].astype(np.int64))
        chosen = np.flatnonzero((numbers >= 0) & (inventory.places >= 0))
        ranks = np.full(len(self.own), len(self.own))
        ranks[self.order] = np.arange(len(self.order))
        chosen = chosen[np.argsort(ranks[numbers[chosen]], kind="stable")]
        places, firsts = np.unique(inventory.places[chosen], return_index=True)
        rows = inventory.census.storages.rows.take(places)
        is_array = np.isin(rows["address"].astype(np.int64), self.array_data[self.array_data != 0])
        np.add.at(self.own, numbers[chosen[firsts]], rows["bytes"] * (rows["is_own"] & ~is_array))

    def is_namespace(self, number: int) -> bool:
        """Tells whether an object is the dict of a module, a class or an instance."""
        return self._search.place_of(number)[1] == GLOBALS

    def is_reached(self, number: int) -> bool:
        return bool((self.order == number).any())

    def paths(self, numbers: Sequence[int]) -> list[str]:
        """Returns each object's path. Those that differ only in an index share one, with `[*]` in its place."""
        # Making a path may fold an earlier one, so all are made before any becomes text.
        for number in numbers:
            self._search.path_to(number)
        return list(map(self._path, numbers))

    def _path(self, number: int) -> str:
        """Returns an object's path. A class on it is named by the module that defines it, whichever imported it."""
        chain = [number]
        while self.holders[chain[-1]] >= 0:
            chain.append(int(self.holders[chain[-1]]))
        path = self._search.path_to(number)
        for step in chain:
            if name := self._class_name(step):
                return name + str(path).removeprefix(str(self._search.path_to(step)))
        return str(path)

    def _class_name(self, number: int) -> str | None:
        types, graph = self._types, self.graph
        kind = types.at(address := int(graph.addresses[number]))
        if kind and types.python.symbols["PyType_Type"] in graph.kind(number).bases:
            scope = np.array([types.field(address, "PyTypeObject.tp_dict")])
            tables, starts, _ = graph.references.dict_values(scope)
            # A class statement sets this first.
            if types.string(types.memory.word(int(tables.entries[0]))) == "__module__":
                module = types.string(types.memory.word(int(starts[0])), 200)
                return f"{module}.{kind.name}" if module else None
        return None


@contextlib.contextmanager
def snapshot_of(process: LiveProcess, is_own: OwnershipTest = owns_all) -> Iterator[Snapshot]:
    gone = Failure(f"process {process.pid} exited while it was read", "Try again while it runs.")
    try:
        pages = Pages(process)
    except Unreadable:
        raise gone from None
    with contextlib.closing(pages):
        try:
            python = find_interpreter(process, pages.mappings)
        except UnknownPython as error:
            raise Failure(f"{error}, so no holder can be named", "See docs/limits.md.") from None
        if python is None:
            raise Failure(f"process {process.pid} has no Python", "`tensorsnoop census` lists its tensors.")
        inventory = Inventory(pages, is_own)
        if not process.has_memory:
            raise gone
        snapshot = Snapshot(Types(MemoryCopy(pages), python), inventory)
        if not process.has_memory:
            raise gone
        yield snapshot
