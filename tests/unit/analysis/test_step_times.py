"""The arithmetic that divides a thread's spans among steps."""

import numpy as np
import pytest

from tracer.analysis.time.step_times import time_before
from tracer.model.schema import LAYOUTS


@pytest.mark.parametrize("seed", range(10))
def test_the_time_before_a_moment_is_that_of_the_spans_cut_there(seed):
    edges = np.sort(np.random.default_rng(seed).choice(100, 20, replace=False))
    spans = np.zeros(10, LAYOUTS["spans"])
    spans["start_ns"], spans["end_ns"] = edges[::2], edges[1::2]
    expected = [np.clip(moment - edges[::2], 0, np.diff(edges)[::2]).sum() for moment in range(101)]
    assert time_before(spans, np.arange(101)).tolist() == expected
