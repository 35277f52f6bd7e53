"""Judges a trace in two passes: one over the small tables, and one replay."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field

from tracer.analysis.leaks.answer import DEFAULT_MIN_GROWTH, Findings, Work, work_of
from tracer.analysis.leaks.gathering import Gathering
from tracer.analysis.leaks.judge import Answer, Trend
from tracer.analysis.leaks.leak import Leak, by_site
from tracer.analysis.leaks.objects import Fate, ObjectLives, Objects, judge_objects
from tracer.analysis.leaks.post_mortem import Failures, Incident, Overview
from tracer.analysis.leaks.readings import HostParts, MemoryReadings
from tracer.analysis.leaks.sites import ProcessJudge
from tracer.analysis.leaks.verdict import Verdict, added, verdict_of
from tracer.analysis.leaks.working import working_times
from tracer.analysis.memory.totals import RowCounts
from tracer.analysis.replay.batch import Batch
from tracer.analysis.replay.scan import Analysis, LiveAt, scan
from tracer.analysis.replay.view import View
from tracer.model.schema import WINDOW
from tracer.model.tables import Table, join


@dataclass
class Leaks:
    findings: Findings
    verdict: Verdict | None
    objects: Objects | None  # None without `record --tensors`.
    older_frees: int
    overview: Overview
    within: str | None
    is_filtered: bool  # By thread, device or function.
    hidden: list[Leak]  # The leaks that those filters leave out.

    @property
    def sites(self) -> list[Leak]:
        return self.findings.sites

    @property
    def leaked_bytes(self) -> int:
        return round(sum(leak.cost for leak in self.findings.leaks))

    @property
    def leaked_objects(self) -> int:
        survivors = self.objects.survivors if self.objects else []
        own = [each for each in survivors if not each.by_torch]
        return sum(each.count for each in own if self.within or each.fate is Fate.ACCUMULATING)

    @property
    def host_answers(self) -> dict[str, Answer]:
        """Memory that is no tensor belongs to no thread, device or function."""
        return self.verdict.answers if self.verdict and not self.is_filtered else {}

    @property
    def answer(self) -> Answer:
        answers = {self.findings.answer, *self.host_answers.values()}
        return Answer.LEAK if self.leaked_objects else next(each for each in Answer if each in answers)


class _Windows(Analysis):
    """Saves the view a pass of its own. A window may end after the range does."""

    tables = ("windows",)

    def __init__(self, view: View) -> None:
        super().__init__(view.derive(until_ns=None) if view.definitions.recording.budget else view)
        self.rows: list[Table] = []

    def add(self, batch: Batch) -> None:
        self.rows.append(batch.chunk["windows"])


@dataclass
class _Judged:
    """Collects the results of the recordings, each of which has its own working times, sampling and readings."""

    min_growth: int
    is_chosen: Callable[[int], bool] | None
    chosen: list[Leak] = field(default_factory=list)
    unfiltered: list[Leak] = field(default_factory=list)
    work: list[Work] = field(default_factory=list)
    verdicts: list[Verdict] = field(default_factory=list)
    judges: dict[int, ProcessJudge] = field(default_factory=dict)

    def add(self, part: View, readings: MemoryReadings, others: list[Analysis]) -> None:
        whole, working = part.derive(tids=(), devices=()), working_times(part)
        everything, parts = Gathering(whole, working), HostParts(whole, readings.rows(of_devices=False))
        selected = everything if whole.selection == part.selection else Gathering(part, working)
        scan(part, *{everything, selected}, parts, *others)
        judges = everything.judges()
        leaks = [leak for each in judges.values() for leak in each.leaks()]
        self.unfiltered += leaks
        if len(parts.times_ns) > 1:
            self.verdicts.append(verdict_of(parts, readings.rows(of_devices=True), judges, leaks, self.min_growth))
        if selected is not everything or self.is_chosen:
            judges = judges if selected is everything else selected.judges()
            leaks = [leak for each in judges.values() for leak in each.leaks(self.is_chosen)]
        self.chosen += leaks
        self.judges |= judges
        self.work += [work_of(each, part.sites) for each in judges.values()]


def find_leaks(view: View, min_growth: int = DEFAULT_MIN_GROWTH, within: str | None = None) -> Leaks:
    parts, windows, failures, frees = view.parts(), _Windows(view), Failures(view), RowCounts(view, "older_frees")
    readings = [MemoryReadings(view, part) for part in parts]
    scan(windows.view, windows, failures, frees, *readings)
    view.windows = join(windows.rows, WINDOW)

    lives = ObjectLives(view, working_times(view), within) if view.definitions.recording.tensors else None
    incidents, examined = failures.incidents(), dict[Incident, LiveAt]()
    judged = _Judged(min_growth, (lambda stack: view.sites.is_within(stack, within)) if within else None)
    for part, own_readings in zip(parts, readings, strict=True):
        own = {each: each.analysis(part) for each in incidents if each.process in part.processes}
        judged.add(part, own_readings, [*own.values(), *filter(None, [lives])])
        examined |= own
    findings = Findings(by_site(judged.chosen), judged.work, min_growth)
    shown = {stack for leak in findings.leaks for stack in leak.bytes_by_stack}
    hidden = (each for each in by_site(judged.unfiltered) if each.trend is Trend.GROWING and each.stack not in shown)
    return Leaks(
        findings,
        functools.reduce(added, judged.verdicts) if judged.verdicts else None,
        judge_objects(view, lives, judged.judges) if lives else None,
        frees.counts["older_frees"],
        failures.overview({each: examined[each] for each in incidents}),
        within,
        bool(within or view.selection.tids or view.selection.devices),
        [each for each in hidden if each.cost >= min_growth],
    )
