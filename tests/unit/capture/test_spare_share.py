"""Once the census is done, malloc's windows get most of the budget that was set aside for reading memory."""

import collections
from types import SimpleNamespace

import pytest
from saved_rings import DictMap

from tracer.capture.heap import malloc_windows
from tracer.capture.heap.malloc_windows import Cycle, MallocWindows
from tracer.capture.options import Options
from tracer.capture.processes.governor import READING_SHARE
from tracer.capture.sources import heap

BUDGET, CYCLE_COST_NS = 0.01, 30_000_000


def new_windows(share):
    programs = SimpleNamespace(maps=collections.defaultdict(DictMap))
    return MallocWindows(programs, SimpleNamespace(number=1), None, None, 1000, share)


def spare_share_after_a_poll(monkeypatch, awaits_census, **options):
    monkeypatch.setattr(heap, "trap_ns", lambda _: 1000)
    process = SimpleNamespace(wants_heap=True, enabled_ns=1, awaits_census=awaits_census)
    source = heap.Heap(SimpleNamespace(programs=None, options=Options(**options), processes={1: process}))
    windows = new_windows(0.004)
    source._heaps[1] = SimpleNamespace(windows=windows, scans=None)
    source.poll()
    return windows.spare_share


def test_nothing_is_spare_while_the_census_is_awaited(monkeypatch):
    assert spare_share_after_a_poll(monkeypatch, awaits_census=True, budget=BUDGET) == 0


def test_three_quarters_of_the_budget_for_reading_are_spare_after_the_census(monkeypatch):
    spare = spare_share_after_a_poll(monkeypatch, awaits_census=False, budget=BUDGET)
    assert spare == pytest.approx(0.75 * READING_SHARE * BUDGET)


def test_nothing_is_spare_where_only_the_heap_has_a_budget(monkeypatch):
    assert spare_share_after_a_poll(monkeypatch, awaits_census=False, heap_budget=BUDGET) == 0


@pytest.mark.parametrize("spare_share", [0, 0.0015, 0.004])
def test_running_windows_spend_their_own_share_and_the_spare_one(monkeypatch, spare_share):
    """The loop runs in this thread, on a clock that only its waits advance. The spare share comes after 10 cycles."""
    windows, now_ns, ends_ns = new_windows(0.004), 0, []

    def wait(seconds):
        nonlocal now_ns
        now_ns += round(seconds * 1e9)
        return len(ends_ns) == 30

    def cycle(number, last):
        ends_ns.append(now_ns)
        if number == 10:
            windows.spare_share = spare_share
        return Cycle(number, 1.0, now_ns, CYCLE_COST_NS), last

    monkeypatch.setattr(malloc_windows, "time", SimpleNamespace(monotonic_ns=lambda: now_ns))
    monkeypatch.setattr(malloc_windows, "random", SimpleNamespace(uniform=lambda low, high: (low + high) / 2))
    monkeypatch.setattr(windows.stopping, "wait", wait)
    monkeypatch.setattr(windows, "_cycle", cycle)
    windows.run()

    def spent_share(first, last):
        return (last - first) * CYCLE_COST_NS / (ends_ns[last] - ends_ns[first])

    assert spent_share(2, 9) == pytest.approx(0.004)
    assert spent_share(15, 29) == pytest.approx(0.004 + spare_share)
