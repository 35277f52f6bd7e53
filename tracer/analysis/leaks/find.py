"""Judges a trace in two passes: one over the small tables, and one replay. A late heap has a replay of its own."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field

from tracer.analysis.leaks.answer import DEFAULT_MIN_GROWTH, Findings, Work, work_of
from tracer.analysis.leaks.gathering import Gathering
from tracer.analysis.leaks.judge import Answer, Trend
from tracer.analysis.leaks.leak import Leak, by_site
from tracer.analysis.leaks.mapped_files import MappedFile, MappedFiles
from tracer.analysis.leaks.objects import Fate, ObjectLives, Objects, judge_objects
from tracer.analysis.leaks.outside import OutsideGrowth, outside_growth
from tracer.analysis.leaks.post_mortem import Failures, Incident, Overview
from tracer.analysis.leaks.readings import HostParts, MemoryReadings
from tracer.analysis.leaks.sites import ProcessJudge
from tracer.analysis.leaks.verdict import Verdict, added, verdict_of
from tracer.analysis.leaks.working import working_times
from tracer.analysis.memory.gpus import Gpus, find_gpus, uses_gpus
from tracer.analysis.memory.totals import RowCounts
from tracer.analysis.replay.backward import step_marks
from tracer.analysis.replay.batch import Batch
from tracer.analysis.replay.scan import Analysis, LiveAt, scan
from tracer.analysis.replay.view import View
from tracer.model.codes import Domain
from tracer.model.devices import CPU
from tracer.model.schema import GAUGE, LAYOUTS, WINDOW
from tracer.model.tables import Table, join, where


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
    gpus: Gpus
    outside: list[OutsideGrowth]
    mapped_files: list[MappedFile]
    device: str  # The one kind that was recorded, if not all were.
    host_readings: Table

    @property
    def sites(self) -> list[Leak]:
        return self.findings.sites

    @property
    def leaked_bytes(self) -> int:
        return round(sum(leak.cost for leak in self.findings.leaks))

    def listed_growth(self, *domains: Domain) -> int:
        """Sums what the listed lines gained on the host in some domains, with the objects of tensors."""
        own = (each for each in (*self.sites, *self.findings.suspects) if each.domain in domains)
        return round(sum(each.cost if each.device == CPU else each.cost - each.grown_bytes for each in own))

    @property
    def explained_bytes(self) -> int:
        """Gives the part of the host's growth that the lines have. Estimates cannot explain more than was measured."""
        parts = self.verdict.growth if self.verdict else {}
        in_use = sum(size for part, size in parts.items() if part not in ("heap_free", "other"))
        return max(0, min(self.listed_growth(*Domain), in_use, sum(parts.values())))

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
        answers = {self.findings.answer, *self.host_answers.values(), *(each.answer for each in self.outside)}
        return Answer.LEAK if self.leaked_objects else next(each for each in Answer if each in answers)


class _Windows(Analysis):
    """Saves the view a pass of its own. A window may end after the range does."""

    tables = ("windows",)

    def __init__(self, view: View) -> None:
        super().__init__(view.derive(until_ns=None) if view.definitions.recording.budget else view)
        self.rows: list[Table] = []

    def add(self, batch: Batch) -> None:
        self.rows.append(batch.chunk["windows"])


class _Steps(Analysis):
    """Counts each process's steps from its calls of backward(), which a recording of wall time has."""

    tables = ("backward_passes",)

    def __init__(self, view: View) -> None:
        super().__init__(view)
        self._passes: list[Table] = []

    def add(self, batch: Batch) -> None:
        self._passes.append(batch.rows("backward_passes"))

    def count(self, process: int, since_ns: int) -> int:
        # A budget may have taken out the probe on backward() too.
        if not self.view.definitions.recording.wall or self.view.has_gaps_in(process):
            return 0
        passes = join(self._passes, LAYOUTS["backward_passes"])
        return len(step_marks(where(passes, (passes["process"] == process) & (passes["time_ns"] >= since_ns))))


def _own_parts(view: View, readings: Table) -> dict[int, HostParts]:
    """Each process whose heap was followed has its estimates checked against its own readings."""
    followed = (number for number, each in view.processes.items() if each.has_heap and not view.has_gaps_in(number))
    return {number: HostParts(view, where(readings, readings["process"] == number)) for number in followed}


def _with_rests(judges: dict[int, ProcessJudge], parts: dict[int, HostParts]) -> dict[int, ProcessJudge]:
    """Gives each judge the readings of its process's memory that is neither a tensor nor an array."""
    for number in judges.keys() & parts.keys():
        judges[number].rest = judges[number].stacks.clock.at(parts[number].times_ns, parts[number].rest())
    return judges


@dataclass
class _Judged:
    """Collects the results of the recordings, each of which has its own working times, sampling and readings."""

    min_growth: int
    is_chosen: Callable[[int], bool] | None
    chosen: list[Leak] = field(default_factory=list)
    unfiltered: list[Leak] = field(default_factory=list)
    verdicts: list[Verdict] = field(default_factory=list)
    judges: dict[int, ProcessJudge] = field(default_factory=dict)

    def add(self, part: View, readings: MemoryReadings, others: list[Analysis]) -> None:
        whole, working = part.derive(tids=(), devices=()), working_times(part)
        everything, parts = Gathering(whole, working), HostParts(whole, readings.rows(of_devices=False))
        selected = everything if whole.selection == part.selection else Gathering(part, working)
        heaps = _own_parts(whole, readings.rows(of_devices=False))
        scan(part, *{everything, selected}, parts, *heaps.values(), *others)
        judges = _with_rests(everything.judges(), heaps)
        leaks = [leak for each in judges.values() for leak in each.leaks()]
        self.unfiltered += leaks
        if len(parts.times_ns) > 1:
            self.verdicts.append(verdict_of(parts, readings.rows(of_devices=True), judges, leaks, self.min_growth))
        if selected is not everything or self.is_chosen:
            judges = judges if selected is everything else _with_rests(selected.judges(), heaps)
            leaks = [leak for each in judges.values() for leak in each.leaks(self.is_chosen)]
        self.chosen += leaks
        self.judges |= judges

    def work(self, view: View, steps: _Steps, since_ns: int = 0) -> list[Work]:
        return [work_of(each, view.sites, steps.count(number, since_ns)) for number, each in self.judges.items()]


def _rejudge_heap(judged: _Judged, readings: dict[View, MemoryReadings]) -> _Judged:
    """Judges the heap from when it began to be followed. Its lines are then set against the growth of the same time."""
    late = _Judged(judged.min_growth, judged.is_chosen)
    for part, own_readings in readings.items():
        late.add(part, own_readings, [])
    for leaks, late_leaks in ((judged.chosen, late.chosen), (judged.unfiltered, late.unfiltered)):
        leaks[:] = [each for each in leaks if each.is_of_tensors]
        leaks += (each for each in late_leaks if not each.is_of_tensors)
    lines = Findings(by_site([each for each in late.unfiltered if not each.is_of_tensors]), [], judged.min_growth)
    if lines.leaks and late.verdicts:
        judged.verdicts = late.verdicts
    return late


def find_leaks(view: View, min_growth: int = DEFAULT_MIN_GROWTH, within: str | None = None) -> Leaks:
    parts, windows, failures, frees = view.parts(), _Windows(view), Failures(view), RowCounts(view, "older_frees")
    readings = [MemoryReadings(view, part) for part in parts]
    files, steps = MappedFiles(view), _Steps(view)
    late_parts = view.derive(since_ns=view.late_heap_ns).parts() if view.late_heap_ns else []
    late_readings = {part: MemoryReadings(view, part) for part in late_parts}
    scan(windows.view, windows, failures, frees, files, steps, *readings, *late_readings.values())
    view.windows = join(windows.rows, WINDOW)

    lives = ObjectLives(view, working_times(view), within) if view.definitions.recording.tensors else None
    incidents, examined = failures.incidents(), dict[Incident, LiveAt]()
    judged = _Judged(min_growth, (lambda stack: view.sites.is_within(stack, within)) if within else None)
    # The segments of several recordings must be read in the order of time.
    gpus = Gpus(view) if len(parts) == 1 else find_gpus(view)
    # These analyses share the judge's replay.
    sharing = [lives, gpus if len(parts) == 1 and uses_gpus(view) else None]
    for part, own_readings in zip(parts, readings, strict=True):
        own = {each: each.analysis(part) for each in incidents if each.process in part.processes}
        judged.add(part, own_readings, [*own.values(), *filter(None, sharing)])
        examined |= own
    heap_work = _rejudge_heap(judged, late_readings).work(view, steps, view.late_heap_ns) if view.late_heap_ns else []
    findings = Findings(by_site(judged.chosen, across_ranks=True), judged.work(view, steps), min_growth, heap_work)
    findings.unseen_allocator = next(filter(None, (each.unseen_allocator for each in view.processes.values())), None)
    shown = {stack for leak in findings.leaks for stack in leak.bytes_by_stack}
    hidden = (each for each in by_site(judged.unfiltered) if each.trend is Trend.GROWING and each.stack not in shown)
    return Leaks(
        findings=findings,
        verdict=functools.reduce(added, judged.verdicts) if judged.verdicts else None,
        objects=judge_objects(view, lives, judged.judges) if lives else None,
        older_frees=frees.counts["older_frees"],
        overview=failures.overview({each: examined[each] for each in incidents}),
        within=within,
        is_filtered=bool(within or view.selection.tids or view.selection.devices),
        hidden=[each for each in hidden if each.cost >= min_growth],
        gpus=gpus,
        outside=[] if within or view.selection.tids else list(outside_growth(gpus, min_growth)),
        mapped_files=files.grown(),
        device=view.definitions.recording.device,
        host_readings=join([each.rows(of_devices=False) for each in readings], GAUGE),
    )
