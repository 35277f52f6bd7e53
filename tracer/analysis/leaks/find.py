"""Runs every judge in two passes: one over the small tables, and one replay."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass

from tracer.analysis.leaks.exact import SiteHistories, judge_exact
from tracer.analysis.leaks.leak import Leak, LeakKind, merged, worst_first
from tracer.analysis.leaks.objects import Fate, ObjectLives, Objects, judge_objects
from tracer.analysis.leaks.post_mortem import Failures, Incident, Overview
from tracer.analysis.leaks.verdict import MemoryReadings, Verdict, added, verdict_of
from tracer.analysis.leaks.windowed import LedgerUntil, judge_windowed
from tracer.analysis.leaks.working import working_times
from tracer.analysis.memory.totals import RowCounts
from tracer.analysis.replay.batch import Batch
from tracer.analysis.replay.scan import Analysis, LiveAt, scan
from tracer.analysis.replay.view import View
from tracer.model.schema import ALLOCATION, WINDOW
from tracer.model.tables import Table, empty, join

DEFAULT_MIN_GROWTH = 1 << 20


@dataclass
class Leaks:
    sites: list[Leak]  # Worst first.
    verdict: Verdict | None
    objects: Objects | None  # None without `record --tensors`.
    older_frees: int
    overview: Overview
    min_growth: int
    within: str | None

    @property
    def leaked_bytes(self) -> int:
        return sum(leak.live_bytes for leak in self.sites if leak.kind is not LeakKind.LEVELLED_OFF)

    @property
    def leaked_objects(self) -> int:
        survivors = self.objects.survivors if self.objects else []
        own = [each for each in survivors if not each.by_torch]
        return sum(each.count for each in own if self.within or each.fate is Fate.ACCUMULATING)


class _Windows(Analysis):
    """Saves the view a pass of its own. A window may end after the range does."""

    tables = ("windows",)

    def __init__(self, view: View) -> None:
        super().__init__(view.derive(until_ns=None) if view.definitions.recording.budget else view)
        self.rows: list[Table] = []

    def add(self, batch: Batch) -> None:
        self.rows.append(batch.chunk["windows"])


def _judge(
    part: View, readings: MemoryReadings, min_growth: int, others: Sequence[Analysis]
) -> tuple[list[Leak], Verdict | None]:
    """Each recording has its own working times, sampling and readings."""
    histories, moments = SiteHistories(part), readings.moments(part)
    end_ns = max((time.end_ns for time in histories.working.values()), default=part.end_ns)
    ledgers = [LedgerUntil(part, end_ns)] if part.has_gaps else []
    scan(part, histories, *moments, *ledgers, *others)
    leaks, kept = judge_exact(histories, min_growth), empty(ALLOCATION)
    if ledgers:
        kept = ledgers[0].kept()
        leaks += judge_windowed(part, ledgers[0].ledger, kept, min_growth)
    return leaks, verdict_of(part, readings, moments, kept) if moments else None


def find_leaks(view: View, min_growth: int = DEFAULT_MIN_GROWTH, within: str | None = None) -> Leaks:
    parts, windows, failures, frees = view.parts(), _Windows(view), Failures(view), RowCounts(view, "older_frees")
    readings = [MemoryReadings(view, part) for part in parts]
    scan(windows.view, windows, failures, frees, *readings)
    view.windows = join(windows.rows, WINDOW)

    lives = ObjectLives(view, working_times(view), within) if view.definitions.recording.tensors else None
    incidents, examined = failures.incidents(), dict[Incident, LiveAt]()
    leaks, verdicts = [], []
    for part, own_readings in zip(parts, readings, strict=True):
        own = {each: each.analysis(part) for each in incidents if each.process in part.processes}
        found, verdict = _judge(part, own_readings, min_growth, [*own.values(), *filter(None, [lives])])
        examined |= own
        leaks += found
        if verdict:
            verdicts.append(verdict)
    by_site = merged(((view.sites.of_stack[each.stack], each.device, each.kind), each) for each in leaks)
    return Leaks(
        [leak for leak in worst_first(by_site.values()) if not within or view.sites.is_within(leak.stack, within)],
        functools.reduce(added, verdicts) if verdicts else None,
        judge_objects(view, lives) if lives else None,
        frees.counts["older_frees"],
        failures.overview({each: examined[each] for each in incidents}),
        min_growth,
        within,
    )
