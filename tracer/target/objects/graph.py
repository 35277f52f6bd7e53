"""Holds every object that can refer to another, and those references, as arrays."""

from array import array
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tracer.model.tables import Integers, Mask
from tracer.target.objects.references import References, Spans
from tracer.target.objects.types import Form, Type, Types
from tracer.target.process.memory_copy import could_be_pointers

MAX_OBJECTS = 50_000_000
MAX_SLOTS = 2_000_000_000
_MAX_ROUNDS = 200
_RETRIES = 4
_MAX_RENEWALS, _RENEWED_BYTES = 1024, 128
_MOST_REFERENCES = 1 << 22
_LONG_SPAN = 4096
_BATCH = 1 << 18
_GC_HEADER = 16
_GC_STATE_BYTES = 320
_LEAF, _NO_OBJECT = -1, -2
CHANGED = "the process changed while it was read, so some holders may be missing"
TOO_LARGE = "the process has too many objects to read them all"


def tracked_objects(types: Types) -> tuple[Integers, bool]:
    """Returns all that the cyclic collector knows, reachable or not, and whether its lists were whole.

    The lists' heads move between releases. A head is any pair of words whose neighbour points back at it.
    """
    word, found, whole = types.memory.word, array("q"), True
    for head in range(types.python.gc_state, types.python.gc_state + _GC_STATE_BYTES, 8):
        forward, back = word(head) & ~3, word(head + 8) & ~3
        if not forward or (word(forward + 8) & ~3 != head and word(back) & ~3 != head):
            continue
        # A list that broke underfoot is followed from its other end too.
        for link, opposite in ((0, 8), (8, 0)):
            if types.memory.follow_ring(head, link, opposite, found, MAX_OBJECTS):
                break
            whole = False
    return np.frombuffer(found, np.int64) + _GC_HEADER, whole


def _slots(spans: Spans) -> Iterator[tuple[Integers, Integers]]:
    """Yields the owner and the address of every slot, a batch at a time."""
    ends: Integers = np.cumsum(spans.counts)
    for first in range(0, int(ends[-1]) if len(ends) else 0, _BATCH):
        numbers = np.arange(first, min(first + _BATCH, int(ends[-1])), dtype=np.int64)
        span = np.searchsorted(ends, numbers, "right")
        index: Integers = numbers - ends[span] + spans.counts[span]
        yield spans.owners[span], spans.starts[span] + index * spans.strides[span]


def _sorted_unique(values: Integers) -> Integers:
    values = np.sort(values)
    return values[np.diff(values, prepend=-1) != 0]


class Graph:
    """Objects are numbered in the order of their addresses. Edges are sorted by their source."""

    def __init__(self, types: Types, seeds: Sequence[int]) -> None:
        self.types = types
        self.warnings: list[str] = []
        self.kinds: list[Type] = []
        self._numbers: dict[int, int] = {}
        self._slots_left, self._renewals_left = MAX_SLOTS, _MAX_RENEWALS
        self._edges: list[tuple[NDArray[Any], ...]] = []
        self._spans = [np.zeros((3, 0), np.int64)]
        self._dangling = [np.zeros(0, np.int64)]
        self.references = References(types)

        tracked, self._is_whole = tracked_objects(types)
        self.addresses = np.zeros(0, np.int64)
        new = np.concatenate([tracked, np.array([seed for seed in seeds if 0 < seed < 1 << 56], np.int64)])
        # Later rounds find what the collector does not track, such as arrays and tuples of them.
        for _ in range(_MAX_ROUNDS):
            new = _sorted_unique(new[self.index(new) < 0])
            new = np.concatenate([batch[self._kinds_of(batch) >= 0] for batch in _batches(new)])
            if not len(new) or len(self.addresses) > MAX_OBJECTS:
                break
            self.addresses = np.sort(np.concatenate([self.addresses, new]), kind="stable")
            new = np.concatenate([self._expand(batch) for batch in _batches(new)])
        if not self._is_whole:
            self.warnings.append(CHANGED)
        if len(new) or self._slots_left < 0 or types.memory.is_full:
            self.warnings.append(TOO_LARGE)
        self._finish()

    def index(self, addresses: Integers) -> Integers:
        """Returns the number of the object at each address, or -1 where there is none."""
        if not len(self.addresses):
            return np.full(len(addresses), -1)
        at = np.minimum(np.searchsorted(self.addresses, addresses), len(self.addresses) - 1)
        return np.where(self.addresses[at] == addresses, at, -1)

    def _kinds_of(self, addresses: Integers) -> Integers:
        """Returns indices into `kinds`, or a negative number for what is no object or can refer to nothing."""
        pointers = self.types.memory.words(addresses + self.types.layout["PyObject.ob_type"])
        pointers = np.where(could_be_pointers(pointers), pointers, 0)
        distinct = _sorted_unique(pointers)
        for pointer in set(distinct.tolist()) - self._numbers.keys():
            kind = self.types.at(pointer)
            self._numbers[pointer] = _LEAF if kind else _NO_OBJECT
            if kind and kind.form is not Form.LEAF:
                self._numbers[pointer] = len(self.kinds)
                self.kinds.append(kind)
        numbers = np.array([self._numbers[pointer] for pointer in distinct.tolist()], np.int64)
        return numbers[np.searchsorted(distinct, pointers)]

    def _expand(self, objects: Integers) -> Integers:
        """Notes the references of these objects, and gives those that they lead to and are not known yet."""
        first, found = len(self._edges), [self._follow(objects)]
        # A list that leaks is one that grows, and it may have been moved since its header was copied.
        for _ in range(_RETRIES):
            objects = self.references.moved(objects, self._forms()[self._kinds_of(objects)])
            if not len(objects):
                break
            kept = [(edges, ~np.isin(edges[0], objects)) for edges in self._edges[first:]]
            self._edges[first:] = [tuple(column[keep] for column in edges) for edges, keep in kept]
            found.append(self._follow(objects, anew=True))
        else:
            self._is_whole = False
        return np.concatenate(found)

    def _forms(self) -> Integers:
        """Returns the form of each kind. The last two are for the negative numbers."""
        return np.array([*(kind.form for kind in self.kinds), Form.LEAF, Form.LEAF], np.uint8)

    def _believable(self, spans: Spans) -> Spans:
        """A size that was misread would make a container of half the heap. A long span must hold objects."""
        memory, counts = self.types.memory, spans.counts.copy()
        for at in np.flatnonzero(counts > _LONG_SPAN).tolist():
            start, count, stride = int(spans.starts[at]), int(counts[at]), int(spans.strides[at])
            items = [memory.word(start + stride * (count * eighth // 8)) & ~1 for eighth in range(8)]
            is_mapped = memory.pages.mapping_at(start + stride * (count - 1)) or count < _BATCH
            # An item that is newer than the copy of its page is no object yet.
            if not is_mapped or sum(bool(item) and self.types.of(item) is None for item in items) > 3:
                counts[at] = 0
        return spans._replace(counts=counts)

    def _follow(self, objects: Integers, anew: bool = False) -> Integers:
        memory, found = self.types.memory, [np.zeros(0, np.int64)]
        # Neither a freed object has references, nor a word that merely comes before a pointer to a type.
        counts = memory.words(objects)
        counts = counts & 0xFFFFFFFF if self.types.layout.minor >= 14 else counts
        objects = objects[(counts > 0) & (counts < _MOST_REFERENCES) & (self._kinds_of(objects) >= 0)]
        if not len(objects):
            return objects
        for spans in self.references.spans(objects, self.kinds, self._kinds_of(objects)):
            if anew:
                for at in np.flatnonzero(spans.counts).tolist():
                    memory.forget(int(spans.starts[at]), int(spans.counts[at] * spans.strides[at]))
            spans = self._believable(spans)
            if not spans.are_keys:
                extents = np.stack([spans.starts, spans.starts + spans.counts * spans.strides, objects[spans.owners]])
                self._spans.append(extents[:, spans.counts > 0])
            for owners, slots in _slots(spans):
                self._slots_left -= len(slots)
                if self._slots_left < 0:
                    break
                # Python 3.14 tags the references in a frame.
                targets = memory.words(slots) & ~int(self.types.layout.minor >= 14)
                keep = np.flatnonzero(could_be_pointers(targets))
                if spans.are_certain:
                    self._renew(slots[keep], targets[keep])
                keep = keep[self._kinds_of(targets[keep]) >= 0]
                are_keys = np.full(len(keep), spans.are_keys)
                self._edges.append((objects[owners[keep]], targets[keep], slots[keep], are_keys))
                found.append(targets[keep][self.index(targets[keep]) < 0])
        return np.concatenate(found)

    def _renew(self, slots: Integers, targets: Integers) -> None:
        """A slot that leads to no object was copied at another moment than its target, which may be the newer."""
        memory = self.types.memory
        is_dangling = (self._kinds_of(targets) == _NO_OBJECT) | (memory.words(targets) == 0)
        self._dangling.append(slots[is_dangling])
        for target in targets[is_dangling][: self._renewals_left].tolist():
            memory.forget(target - 2 * _GC_HEADER, _RENEWED_BYTES)
            self._renewals_left -= 1

    def _finish(self) -> None:
        def joined(column: int, as_index: bool = False) -> Integers:
            parts = [self.index(each[column]).astype(np.int32) if as_index else each[column] for each in self._edges]
            return np.concatenate(parts) if parts else np.zeros(0, np.int64)

        sources, targets = joined(0, as_index=True), joined(1, as_index=True)
        order = np.flatnonzero(targets >= 0)
        order = order[np.argsort(sources[order], kind="stable")]
        self.sources, self.targets, self.slots = sources[order], targets[order], joined(2)[order]
        self.is_key = joined(3)[order].astype(bool)
        self._edges.clear()
        self.first_edge = np.searchsorted(self.sources, np.arange(len(self.addresses) + 1, dtype=np.int32))
        self.kind_of = np.concatenate([self._kinds_of(batch) for batch in _batches(self.addresses)]).astype(np.int32)
        self.forms = self._forms()[self.kind_of]
        self.counts = np.concatenate([self.types.memory.words(each) & 0xFFFFFFFF for each in _batches(self.addresses)])
        self.dangling_slots = np.concatenate(self._dangling)
        spans, self._spans = np.concatenate(self._spans, axis=1), []
        self._span_starts, self._span_ends, self._span_owners = spans[:, np.argsort(spans[0])]

    def owners_of(self, slots: Integers) -> Integers:
        """Returns the number of the object that has each slot, even an empty one, or -1 where there is none."""
        if not len(self._span_starts):
            return np.full(len(slots), -1)
        at = np.searchsorted(self._span_starts, slots, "right") - 1
        return np.where((at >= 0) & (slots < self._span_ends[at]), self.index(self._span_owners[at]), -1)

    def kind(self, number: int) -> Type:
        return self.kinds[int(self.kind_of[number])]

    def edges_from(self, objects: Integers) -> Integers:
        starts, counts = self.first_edge[objects], self.first_edge[objects + 1] - self.first_edge[objects]
        return np.arange(counts.sum()) + np.repeat(starts - np.cumsum(counts) + counts, counts)

    def held_from_outside(self, counts: Integers) -> Mask:
        """Marks objects with more references than other objects account for, as the cyclic collector reasons."""
        return counts > np.bincount(self.targets, minlength=len(counts))


def _batches(values: Integers) -> Iterator[Integers]:
    return (values[start : start + _BATCH] for start in range(0, max(1, len(values)), _BATCH))
