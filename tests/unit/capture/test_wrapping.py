from hypothesis import given
from hypothesis import strategies as st
from synthetic import as_events

from probes.events import BlockEvent
from tracer.capture.blocks.wrapping import Wrapping


@given(st.lists(st.tuples(st.integers(1, 30), st.integers(1, 10)), unique_by=lambda wrap: wrap[0]), st.randoms())
def test_every_wrapped_byte_counts_once_until_its_last_wrap_ends(wraps, chance):
    wrapping, live, open_wraps = Wrapping(), {}, {}
    order = [*wraps, *wraps]
    chance.shuffle(order)
    for time, (start, size) in enumerate(order):
        kind = BlockEvent.FREE if open_wraps.pop(start, None) else BlockEvent.ALLOCATE
        if kind == BlockEvent.ALLOCATE:
            open_wraps[start] = size
        events = as_events([(time, kind, start, open_wraps.get(start, 0), 1)])
        for kind, address, length in wrapping.as_blocks(events, lambda _: False)[["kind", "address", "size"]].tolist():
            if kind == BlockEvent.ALLOCATE:
                live[address] = length
            else:
                del live[address]
        counted = [byte for address, length in live.items() for byte in range(address, address + length)]
        assert len(counted) == len(set(counted))
        assert set(counted) >= {byte for first, length in open_wraps.items() for byte in range(first, first + length)}
    assert live == {}
