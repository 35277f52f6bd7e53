"""A GPU's ranges agree with a model that keeps every page, wherever among the changes the census reads."""

import itertools

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from tracer.analysis.memory.segments import segment_changes
from tracer.capture.blocks.segments import Changes, Range, Ranges, table_of
from tracer.model.codes import Domain, State, Trait
from tracer.model.schema import OPEN

PAGES = 24


def new_ranges(awaits_census):
    ids = itertools.count(1)
    return Ranges(lambda count: np.array([next(ids)]), awaits_census)


def piece(start, end, time_ns=0):
    return Range(start, end - start, 1, Domain.SEGMENT, traits=Trait.EXPANDABLE, alloc_ns=time_ns)


def runs(pages):
    for _, run in itertools.groupby(enumerate(sorted(pages)), lambda item: item[1] - item[0]):
        run = [page for _, page in run]
        yield piece(run[0], run[-1] + 1)


def pages_of(ranges):
    return sorted(page for each in ranges for page in range(each.address, each.end))


def toggle(mapped, start, length):
    """Maps or unmaps as many pages from `start` as are alike, up to `length`. Returns their end."""
    alike = set(itertools.takewhile(lambda page: (page in mapped) == (start in mapped), range(start, start + length)))
    mapped ^= alike
    return max(alike) + 1


CHANGES = st.lists(st.tuples(st.integers(0, PAGES), st.integers(1, 6)), max_size=25)


@settings(max_examples=300)
@given(st.sets(st.integers(0, PAGES)), CHANGES, st.data())
def test_the_census_and_the_changes_give_what_was_there_before_and_what_is_there_now(before, toggles, data):
    read_at = data.draw(st.integers(0, len(toggles)))
    adopted_at = data.draw(st.integers(read_at, len(toggles)))
    ranges, changes, mapped = new_ranges(True), Changes(), set(before)
    for at, change in enumerate([*toggles, None]):
        if at == read_at:
            found = list(runs(mapped))
        if at == adopted_at:
            older = ranges.adopt(found, alloc_ns=0)
        if change:
            end = toggle(mapped, *change)
            apply = ranges.take if change[0] in mapped else ranges.give
            apply(piece(change[0], end, at + 1), changes)
    assert pages_of(older) == sorted(before)
    assert pages_of(ranges.live) == sorted(mapped)
    assert {each.state for each in changes.ended} <= {State.FREED}
    ended = {each.id for each in changes.ended}
    assert sorted(each for each in older + changes.born if each.id not in ended and each.end_ns == OPEN) == ranges.live


@given(CHANGES)
def test_the_rows_give_back_the_pages_that_each_call_mapped_or_unmapped(toggles):
    ranges, changes, mapped, calls = new_ranges(False), Changes(), set(), []
    for time_ns, (start, length) in enumerate(toggles, 1):
        end = toggle(mapped, start, length)
        apply = ranges.take if start in mapped else ranges.give
        apply(piece(start, end, time_ns), changes)
        calls += ((time_ns, "map" if start in mapped else "unmap", page) for page in range(start, end))
    found = segment_changes(table_of(changes.born), table_of(changes.ended))
    assert sorted((e.time_ns, e.change, e.address + at) for e in found for at in range(e.bytes)) == calls


def test_a_free_with_no_size_ends_only_a_range_that_begins_there():
    ranges, changes = new_ranges(False), Changes()
    ranges.take(piece(10, 20), changes)
    for address in (5, 15, 25):
        ranges.give(piece(address, address), changes)
    assert changes.ended == []
    ranges.give(piece(10, 10), changes)
    assert (ranges.live, pages_of(changes.ended)) == ([], list(range(10, 20)))
