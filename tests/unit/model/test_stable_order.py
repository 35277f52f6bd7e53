"""The sort that orders the rows of large tables."""

import numpy as np
import pytest

from tracer.model.tables import stable_order


@pytest.mark.parametrize("seed", range(10))
@pytest.mark.parametrize(
    ("kind", "lowest", "span"),
    [("u8", 0x7F << 40, 1 << 30), ("u8", 1 << 63, 99), ("u8", 0, (1 << 64) - 1), ("i8", -(1 << 53), 1 << 54)],
)
def test_stable_order_agrees_with_pythons_stable_sort(seed, kind, lowest, span):
    chance = np.random.default_rng(seed)
    values = chance.choice(chance.integers(lowest, lowest + span, 50, kind), 100 * seed)
    assert stable_order(values).tolist() == sorted(range(len(values)), key=values.item)
