"""Chooses the objects that are worth naming: those that retain much, or have grown, beyond the others named."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from tracer.model.definitions import Container
from tracer.model.tables import Integers, Mask
from tracer.target.heap.snapshot import NO_ITEMS, Snapshot, Tree

_LEAST_BYTES = 64 << 10
_LEAST_SHARE = 0.002
_MOST = 200
# A container with more items than this is named for them all, unless one of them is most of it.
_FEW_ITEMS = 8


class Named(NamedTuple):
    container: Container
    address: int
    arrays: Integers  # The addresses of the data of the NumPy arrays that it holds.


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


def _describe(snapshot: Snapshot, number: int, size: int, **growth: int) -> Container:
    count, is_module = int(snapshot.tree.items[number]), snapshot.holders[number] < 0 and snapshot.is_namespace(number)
    kind = "module" if is_module else snapshot.graph.kind(number).name
    return Container(0, snapshot.path(number), kind, None if count == NO_ITEMS or is_module else count, size, **growth)


def largest(snapshot: Snapshot) -> list[Container]:
    found = _chosen(snapshot, snapshot.tree.retained, np.ones(len(snapshot.holders), bool))
    return [_describe(snapshot, *each) for each in sorted(found, key=lambda each: -each[1])[:_MOST]]


def _earlier_selves(before: Tree, now: Tree) -> Integers:
    """Finds each object in the earlier tree, or gives -1. A variable's new value stands for its old one."""
    at = np.searchsorted(before.addresses, now.addresses).clip(max=len(before.addresses) - 1)
    is_same = (before.addresses[at] == now.addresses) & (before.types[at] == now.types)
    by_slot = np.argsort(before.slots)
    other = by_slot[np.searchsorted(before.slots[by_slot], now.slots).clip(max=len(by_slot) - 1)]
    is_successor = (before.slots[other] == now.slots) & (before.types[other] == now.types) & (now.slots != 0)
    return np.where(is_same, at, np.where(is_successor, other, -1))


def _arrays_by_holder(snapshot: Snapshot, named: list[int]) -> tuple[Integers, Integers]:
    """Returns the address of each array's data, and the nearest of the named objects that holds it."""
    numbers = np.flatnonzero(snapshot.array_data)
    holders = numbers.copy()
    while (is_below := (holders >= 0) & ~np.isin(holders, named)).any():
        holders[is_below] = snapshot.holders[holders[is_below]]
    return snapshot.array_data[numbers], holders


def grown(before: Tree, snapshot: Snapshot) -> list[Named]:
    """Lists what retains more than it did, the fastest first."""
    now = snapshot.tree
    earlier = _earlier_selves(before, now)
    is_old = earlier >= 0
    gains = now.retained - before.retained[earlier] * is_old
    # A new object may have the address of one that has gone. What holds it is then new too, or has not grown.
    may_be_named = is_old.copy()
    for number in snapshot.order[gains[snapshot.order] >= _LEAST_BYTES].tolist():
        if (holder := snapshot.holders[number]) >= 0 and (not is_old[holder] or 2 * gains[holder] < gains[number]):
            may_be_named[number] = is_old[holder] and snapshot.is_namespace(holder)
    found = sorted(_chosen(snapshot, gains, may_be_named), key=lambda each: -each[1])[:_MOST]
    data, holders = _arrays_by_holder(snapshot, [number for number, _ in found])
    named = []
    for number, gain in found:
        more_items = int(now.items[number] - before.items[earlier[number]])
        span_ns = int(now.times_ns[number] - before.times_ns[earlier[number]])
        growth = {"grown_items": more_items, "grown_bytes": gain, "span_ns": span_ns}
        container = _describe(snapshot, number, int(now.retained[number]), **growth)
        named.append(Named(container, int(now.addresses[number]), data[holders == number]))
    return named
