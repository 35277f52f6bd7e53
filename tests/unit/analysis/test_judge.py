import numpy as np
import pytest

from tracer.analysis.leaks.judge import Trend, judge
from tracer.analysis.leaks.series import Series, student

MOMENTS = np.arange(121)


def series(levels, is_kept=False):
    return Series(MOMENTS * 10**8, MOMENTS.astype(float), np.asarray(levels, float), is_kept)


@pytest.mark.parametrize(
    ("freedom", "chance", "tabulated"), [(1, 0.025, 12.706), (2, 0.001, 22.327), (10, 0.01, 2.764), (40, 0.0005, 3.551)]
)
def test_students_t_equals_the_tables(freedom, chance, tabulated):
    assert student(freedom, chance) == pytest.approx(tabulated, rel=1e-3)


def test_a_random_walk_is_hardly_ever_taken_for_growth():
    walks = np.random.default_rng(0).normal(size=(2000, len(MOMENTS))).cumsum(axis=1)
    assert sum(judge(series(walk)).trend is Trend.GROWING for walk in walks) <= 6


@pytest.mark.parametrize("seed", range(20))
def test_a_floor_that_rises_under_a_far_larger_swing_is_found_at_its_rate(seed):
    chance = np.random.default_rng(seed)
    in_flight = 1000 * chance.random(len(MOMENTS)) * (chance.random(len(MOMENTS)) < 0.6)
    assert judge(series(in_flight)).trend is Trend.FLAT
    found = judge(series(MOMENTS + in_flight))
    assert (found.trend, found.bytes_per_second) == (Trend.GROWING, pytest.approx(10, rel=0.05))


def test_rare_rises_that_come_at_random_are_never_flat_and_mostly_growth():
    gains = np.random.default_rng(0).poisson(7 / len(MOMENTS), (1000, len(MOMENTS)))
    trends = [judge(series(each.cumsum(), is_kept=True)).trend for each in gains if each[1:].sum() >= 3]
    assert trends.count(Trend.GROWING) > 0.9 * len(trends)
    assert not {Trend.FLAT, Trend.LEVELLED_OFF} & set(trends)
