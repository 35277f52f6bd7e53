import numpy as np
import pytest
from harness import TESTS, Reports
from hypothesis import given
from hypothesis import strategies as st
from synthetic import from_lifetimes, write_trace

from tracer.analysis.attribution.sites import Sites
from tracer.analysis.leaks.find import find_leaks
from tracer.analysis.replay.view import View
from tracer.store.reader import Trace

MIB = 1 << 20
SECONDS = 10


@pytest.fixture(scope="module")
def verdicts(tmp_path_factory):
    path = tmp_path_factory.mktemp("leaks") / "trace"

    def judge(lifetimes):
        seen = [(born, died if died and died < SECONDS else None, *rest) for born, died, *rest in lifetimes]
        rows = from_lifetimes([lifetime for lifetime in seen if 0 <= lifetime[0] < SECONDS])
        with Trace(write_trace(path, rows, end_ns=SECONDS * 10**9)) as trace:
            sites = Sites(trace.definitions)
            leaks = find_leaks(View(trace)).sites
            return [(sites.frame(leak.stack).line, leak.kind, leak.bytes_per_second / MIB) for leak in leaks]

    return judge


def training(step, phase, line=1):
    """Activations pile up in forward and go in backward; gradients last into the next step."""
    for start in np.arange(-phase * step, SECONDS, step):
        for layer in range(12):
            backward = start + step * (0.9 - layer * 0.03)
            yield start + step * (0.02 + layer * 0.04), backward, 8 * MIB, line
            yield backward, start + step * 1.01, MIB, line


def kept(start, end, every, size, line=1):
    return [(time, None, size, line) for time in np.arange(start, end, every)]


STEPS, PHASES = st.floats(0.1, 4), st.floats(0, 1)


@given(STEPS, PHASES, st.floats(0, 4))
def test_training_with_warm_up_has_no_leak(verdicts, step, phase, warm_up):
    assert verdicts([*training(step, phase), *kept(0, warm_up, 0.05, MIB)]) == []


@given(STEPS, PHASES, st.floats(0, 9.9))
def test_one_jump_is_no_leak(verdicts, step, phase, when):
    assert verdicts([*training(step, phase), *kept(when, when + 0.1, 0.01, 50 * MIB, 2)]) == []


@given(st.floats(0.1, 1), PHASES, st.sampled_from([1, 2]))
def test_a_leak_is_found_at_its_rate_under_a_much_larger_churn(verdicts, step, phase, line):
    leaked = kept((1.5 - phase) * step, SECONDS, step, int(step * MIB), line)
    assert verdicts([*training(step, phase), *leaked]) == [(line, "never_freed", pytest.approx(1, rel=0.35))]


@given(st.floats(0, 6.5))
def test_a_leak_that_begins_late_is_found_at_its_rate(verdicts, start):
    assert verdicts(kept(start, SECONDS, 0.05, MIB)) == [(1, "never_freed", pytest.approx(20, rel=0.3))]


@given(st.floats(0.5, 2.8), PHASES)
def test_a_leak_that_comes_once_an_epoch_is_found(verdicts, epoch, phase):
    leaked = kept(0.1 + phase * epoch * 0.9, SECONDS, epoch, 10 * MIB)
    assert verdicts(leaked) == [(1, "never_freed", pytest.approx(10 / epoch, rel=0.4))]


def test_a_leak_is_found_after_a_warm_up_at_the_same_line(verdicts):
    lifetimes = kept(0, 1, 0.01, 10 * MIB) + kept(1, SECONDS, 0.1, MIB)
    assert verdicts(lifetimes) == [(1, "never_freed", pytest.approx(10, rel=0.1))]


def test_a_trickle_after_a_warm_up_is_judged_by_its_own_size(verdicts):
    assert verdicts(kept(0, 2, 0.01, MIB) + kept(2, SECONDS, 0.1, 64)) == []


def test_sites_are_ranked_and_given_their_kinds(verdicts):
    buffer = [(time, time + 0.11, int(time * 5 * MIB) + 1, 2) for time in np.arange(0, SECONDS, 0.1)]
    cache, too_slow = kept(0, 7, 0.05, 5 * MIB, 3), kept(0, SECONDS, 0.1, 5000, 4)
    found = verdicts([*kept(0, SECONDS, 0.5, MIB), *buffer, *cache, *too_slow])
    assert [verdict[:2] for verdict in found] == [
        (2, "growing_buffer"),
        (1, "never_freed"),
        (3, "levelled_off"),
    ]


@pytest.mark.parametrize("older_mib", [0, 4, 8, 12, 16, 100, 1000])
@pytest.mark.parametrize("step", [0.1, 0.3])
def test_what_a_buffer_had_before_the_recording_is_not_counted_in_its_rate(verdicts, older_mib, step):
    starts = np.arange(0.01, SECONDS, step)
    buffer = [(time, time + step + 0.002, int((older_mib + 5 * time) * MIB), 1) for time in starts]
    assert verdicts(buffer) == [(1, "growing_buffer", pytest.approx(5, rel=0.05))]


def test_a_range_after_the_last_allocation_is_not_given_the_growth_from_before_it():
    trace = Reports(TESTS / "released/traces/workers.data")
    assert trace.json("leaks")["growth"]["total"] > 0
    assert trace.json("leaks", "--since", "-0.2")["growth"] is None
