import click
import pytest

from tracer.cli.quantities import MomentType, RangeType, Seconds, Size


@pytest.mark.parametrize(
    ("typed", "size"),
    [("4096", 4096), ("512k", 512 << 10), ("1.5 GiB", 3 << 29), ("100MB", 10**8), ("2M", 2 << 20)],
)
def test_a_size_takes_binary_or_decimal_units(typed, size):
    assert Size().convert(typed, None, None) == size


@pytest.mark.parametrize(("typed", "seconds"), [("5", 5), ("250ms", 0.25), ("90s", 90), ("2m", 120), (".5h", 1800)])
def test_a_time_is_in_seconds_unless_it_has_a_unit(typed, seconds):
    assert Seconds().convert(typed, None, None) == seconds


@pytest.mark.parametrize(
    ("typed", "seconds"), [("1m30s", 90), ("1h 30m", 5400), ("2 minutes", 120), ("1d2h3m4.5s", 93784.5), ("1M30S", 90)]
)
def test_a_time_may_have_several_units(typed, seconds):
    assert Seconds().convert(typed, None, None) == seconds


@pytest.mark.parametrize("typed", ["1m30", "30s1m", "1m1m", "1m,30s", "m", "0", "1.2.3s", "5%"])
def test_ambiguous_times_are_refused(typed):
    with pytest.raises(click.BadParameter):
        Seconds().convert(typed, None, None)


@pytest.mark.parametrize(("typed", "ends"), [("1ns..-1ns", [101, 199]), ("..@150", [None, 150]), ("0..", [100, None])])
def test_either_end_of_a_range_may_be_left_open(typed, ends):
    assert [end and end.resolve(100, 200) for end in RangeType().convert(typed, None, None)] == ends


@pytest.mark.parametrize(("typed", "moment"), [("2ns", 102), ("-30ns", 170), ("@150", 150)])
def test_a_moment_counts_from_the_start_or_the_end_or_is_absolute(typed, moment):
    assert MomentType().convert(typed, None, None).resolve(100, 200) == moment


@pytest.mark.parametrize("kind", [Size(), Seconds(), MomentType(), RangeType()])
@pytest.mark.parametrize("typed", ["", "nan", "inf", "1,5", "1e9", "5 parsecs", "9" * 400])
def test_anything_else_is_wrong_usage(kind, typed):
    with pytest.raises(click.BadParameter):
        kind.convert(typed, None, None)
