"""Chooses the objects that are worth naming: those that retain much, or have grown, beyond the others named."""

import itertools
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from tracer.model.definitions import Container, summed
from tracer.model.tables import Integers, Mask
from tracer.target.heap.snapshot import NO_ITEMS, Snapshot, Tree

_LEAST_BYTES = 64 << 10
_LEAST_SHARE = 0.002
_MOST = 200
# A container with more items than this is named for them all, unless one of them is most of it.
_FEW_ITEMS = 8
# Native code holds a few objects in every step, as do containers whose newest items were made during the reading.
_LEAST_CROWD, _LEAST_CROWD_SHARE = 100, 0.1


class Named(NamedTuple):
    container: Container
    arrays: Integers  # The addresses of the data of the NumPy arrays that it holds.


class _Crowd(NamedTuple):
    """Sums up the small objects of one type that native code holds."""

    first: int  # The number of one of its objects.
    objects: int
    bytes: int
    time_ns: int


def _chosen(snapshot: Snapshot, weights: Integers, may_be_named: Mask) -> Iterator[tuple[int, int]]:
    """Yields objects, each with the part of its weight that no object below it is named for."""
    holders, items, order = snapshot.holders, snapshot.tree.items, snapshot.order
    least = max(_LEAST_BYTES, _LEAST_SHARE * weights[order[holders[order] < 0]].clip(0).sum())
    heavy = order[weights[order] >= least].tolist()
    inside = set[int]()  # The items of a large container, and all that they hold.
    for number in heavy:
        holder = int(holders[number])
        is_item = holder >= 0 and items[holder] > _FEW_ITEMS and 2 * weights[number] < weights[holder]
        if holder in inside or (is_item and not snapshot.is_namespace(holder)):
            inside.add(number)
    named_below = dict.fromkeys(heavy, 0)
    for number in reversed(heavy):
        rest, holder = int(weights[number]) - named_below[number], int(holders[number])
        is_worth_a_name = number not in inside and may_be_named[number] and rest >= least
        # An instance is named in place of its dict.
        if is_worth_a_name and (holder < 0 or not snapshot.is_namespace(number)):
            named_below[number] += rest
            yield number, rest
        if holder in named_below:
            named_below[holder] += named_below[number]


def _describe(snapshot: Snapshot, numbers: list[int]) -> Iterator[Container]:
    for number, path in zip(numbers, snapshot.paths(numbers), strict=True):
        items, size = int(snapshot.tree.items[number]), int(snapshot.tree.retained[number])
        is_module = snapshot.holders[number] < 0 and snapshot.is_namespace(number)
        kind = "module" if is_module else snapshot.graph.kind(number).name
        yield Container(0, path, kind, None if items == NO_ITEMS or is_module else items, size)


def _alike(found: dict[int, Container]) -> list[dict[int, Container]]:
    """Groups the objects that have the same path and type."""
    groups = defaultdict[tuple[str, str], dict[int, Container]](dict)
    for number, each in found.items():
        groups[each.path, each.type][number] = each
    return list(groups.values())


def _crowds(tree: Tree) -> dict[int, _Crowd]:
    """Sums by type the small objects that native code holds, as an XML element does its children."""
    numbers = np.flatnonzero(tree.is_native & (tree.retained < _LEAST_BYTES))
    kinds, firsts, places, counts = np.unique(tree.types[numbers], True, True, True)
    sizes = np.bincount(places, tree.retained[numbers]).astype(np.int64)
    times_ns = (np.bincount(places, tree.times_ns[numbers]) / counts).astype(np.int64)
    rows = np.stack([numbers[firsts], counts, sizes, times_ns], axis=1).tolist()
    return {kind: _Crowd(*row) for kind, row in zip(kinds.tolist(), rows, strict=True)}


def _describe_crowd(snapshot: Snapshot, crowd: _Crowd) -> Container:
    return replace(next(_describe(snapshot, [crowd.first])), items=None, bytes=crowd.bytes, count=crowd.objects)


def largest(snapshot: Snapshot) -> list[Container]:
    """Lists the objects that retain the most bytes, the largest first."""
    sizes = dict(_chosen(snapshot, snapshot.tree.retained, np.ones(len(snapshot.holders), bool)))
    described = zip(sizes, _describe(snapshot, list(sizes)), strict=True)
    found = {number: replace(each, bytes=sizes[number]) for number, each in described}
    least = max(_LEAST_BYTES, _LEAST_CROWD_SHARE * snapshot.own.sum())
    for crowd in _crowds(snapshot.tree).values():
        if crowd.bytes >= least:
            found[crowd.first] = _describe_crowd(snapshot, crowd)
    return sorted((summed([*each.values()]) for each in _alike(found)), key=lambda each: -each.bytes)[:_MOST]


def _earlier_numbers(before: Tree, now: Tree) -> Integers:
    """Finds each object in the earlier tree, or gives -1. A variable's new value stands for its old one."""
    at = np.searchsorted(before.addresses, now.addresses).clip(max=len(before.addresses) - 1)
    is_same = (before.addresses[at] == now.addresses) & (before.types[at] == now.types)
    by_slot = np.argsort(before.slots)
    other = by_slot[np.searchsorted(before.slots[by_slot], now.slots).clip(max=len(by_slot) - 1)]
    is_successor = (before.slots[other] == now.slots) & (before.types[other] == now.types) & (now.slots != 0)
    return np.where(is_same, at, np.where(is_successor, other, -1))


def _nearest(snapshot: Snapshot, numbers: Integers, among: list[int]) -> Integers:
    """Returns the first of `among` on the way from each object to its root, or -1."""
    holders = numbers.copy()
    while (is_below := (holders >= 0) & ~np.isin(holders, among)).any():
        holders[is_below] = snapshot.holders[holders[is_below]]
    return holders


def _grown_crowds(before: Tree, snapshot: Snapshot, least: float) -> Iterator[tuple[int, Container]]:
    earlier = _crowds(before)
    for kind, now in _crowds(snapshot.tree).items():
        then = earlier.get(kind, _Crowd(0, 0, 0, int(before.times_ns.mean())))
        if now.bytes - then.bytes >= least and now.objects - then.objects >= _LEAST_CROWD:
            whole = _describe_crowd(snapshot, now)
            yield now.first, replace(whole, grown_bytes=now.bytes - then.bytes, span_ns=now.time_ns - then.time_ns)


def _taken_over(before: Tree, snapshot: Snapshot, earlier: Integers) -> Integers:
    """Returns the bytes below each object that were there before, but counted for a root of their own.

    A layer counts for `self` while its `forward` runs, and for its model at other times. That is no growth.
    """
    was_a_root = (earlier >= 0) & before.is_root[earlier] & ~snapshot.tree.is_root
    sizes = np.zeros_like(snapshot.own)
    np.add.at(sizes, snapshot.holders[was_a_root], before.retained[earlier[was_a_root]])
    return snapshot.summed_upwards(sizes)


def grown(before: Tree, snapshot: Snapshot) -> list[Named]:
    """Lists what retains more than it did, the fastest first."""
    now = snapshot.tree
    earlier = _earlier_numbers(before, now)
    is_old = earlier >= 0
    gains = now.retained - before.retained[earlier] * is_old - _taken_over(before, snapshot, earlier)
    # A new object may have the address of one that has gone. What holds it is then new too, or has not grown.
    may_be_named = is_old.copy()
    for number in snapshot.order[gains[snapshot.order] >= _LEAST_BYTES].tolist():
        if (holder := snapshot.holders[number]) >= 0 and (not is_old[holder] or 2 * gains[holder] < gains[number]):
            may_be_named[number] = is_old[holder] and snapshot.is_namespace(holder)
    chosen, found = dict(_chosen(snapshot, gains, may_be_named)), dict[int, Container]()
    for (number, gain), each in zip(chosen.items(), _describe(snapshot, list(chosen)), strict=True):
        more_items = int(now.items[number] - before.items[earlier[number]])
        span_ns = int(now.times_ns[number] - before.times_ns[earlier[number]])
        found[number] = replace(each, grown_items=more_items, grown_bytes=gain, span_ns=span_ns)
    found.update(_grown_crowds(before, snapshot, max(_LEAST_BYTES, _LEAST_CROWD_SHARE * sum(chosen.values()))))
    arrays = np.flatnonzero(snapshot.array_data)
    holders, named = _nearest(snapshot, arrays, list(found)), []
    for group in _alike(found):
        # The nodes of a chain have one path, and each retains those that follow it.
        is_outermost = _nearest(snapshot, snapshot.holders[list(group)], list(group)) < 0
        size = sum(each.bytes for each in itertools.compress(group.values(), is_outermost))
        data = snapshot.array_data[arrays[np.isin(holders, list(group))]]
        named.append(Named(replace(summed([*group.values()]), bytes=size), data))
    return sorted(named, key=lambda each: -each.container.bytes_per_second)[:_MOST]
