"""What the first rows of a line stand for depends on how they were found."""

import numpy as np
import pytest

from tracer.analysis.leaks.heap import _gains
from tracer.model.schema import LAYOUTS


@pytest.mark.parametrize(
    ("weight", "first_ns", "times", "gains"),
    [
        pytest.param(4, 0, [30, 50, 60, 70], [800, 400, 400], id="sampled rows stand for two gaps"),
        pytest.param(4, 40, [40, 50, 60, 70], [800, 400, 400], id="and for no time before the recording"),
        pytest.param(1, 0, [50, 60, 70], [100, 100], id="a first reading only marks the start"),
    ],
)
def test_the_first_rows_of_a_line_count_only_for_the_time_that_they_stand_for(weight, first_ns, times, gains):
    rows = np.zeros(4, LAYOUTS["allocations"])
    rows["alloc_ns"], rows["bytes"], rows["weight"] = [50, 50, 60, 70], 100, weight
    found = _gains(rows, np.zeros(0, LAYOUTS["gains"]), first_ns)
    assert [each.tolist() for each in found] == [times, gains]
