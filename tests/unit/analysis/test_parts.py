"""A block that several named tensors view is shared out among them."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from tracer.analysis.attribution.parts import Parts
from tracer.model.schema import ALLOCATION, PART

SMALL = st.integers(1, 4)


@given(st.lists(st.tuples(SMALL, SMALL, SMALL, st.integers(0, 40), SMALL)), st.lists(st.integers(0, 99), max_size=5))
def test_the_pieces_of_a_block_add_up_to_it_however_its_tensors_overlap(parts, sizes):
    rows = np.zeros(len(sizes), ALLOCATION)
    rows["id"], rows["bytes"] = np.arange(len(sizes)) + 1, sizes
    at, pieces, _ = Parts(np.array(parts, PART), [None, *"abcd"]).split(rows)
    assert (pieces >= 0).all()
    assert set(at.tolist()) == set(range(len(sizes)))
    assert np.bincount(at, pieces).tolist() == sizes


def test_an_address_that_had_two_names_in_a_block_names_no_gradient():
    parts = Parts(np.array([(1, 8, 0, 4, 1), (1, 8, 4, 4, 2), (1, 8, 0, 4, 1), (1, 16, 8, 4, 3)], PART), [None, *"abc"])
    assert parts.names(np.array([1, 1, 2]), np.array([8, 16, 16])).tolist() == [0, 3, 0]
