"""Applies every rule to a job, and says of each check what came of it."""

import dataclasses
import enum
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from tracer.analysis.leaks.find import Leaks, find_leaks
from tracer.analysis.leaks.judge import Answer
from tracer.analysis.replay.view import View
from tracer.analysis.time.start_up import steady_part
from tracer.analysis.time.wall import WallTime
from tracer.reports.findings.finding import Finding
from tracer.reports.findings.growth import growth_without_lines, holder_of_growth, leaks_at_lines
from tracer.reports.findings.out_of_memory import failures, out_of_memory
from tracer.reports.findings.scene import Scene
from tracer.reports.findings.stragglers import find_slowness, is_too_brief
from tracer.reports.parts import text
from tracer.reports.parts.answer import PART_TITLES, evidence
from tracer.reports.parts.containers import container_text
from tracer.reports.parts.processes import ending_text, who_text
from tracer.reports.parts.shared import Stacks
from tracer.reports.parts.wall import sharing_note

_FAULTS = {"leak": "a leak", "out_of_memory": "a lack of memory", "hang": "a hang", "slowness": "a known slowdown"}


class Outcome(enum.StrEnum):
    FOUND = "found"
    UNDECIDED = "undecided"
    CLEAR = "clear"
    NOT_CHECKED = "not_checked"


class Check(NamedTuple):
    name: str
    outcome: Outcome
    evidence: str

    @property
    def title(self) -> str:
        return f"{self.name.replace('_', ' ').capitalize()}?"


class Found(NamedTuple):
    """Holds a finding with the stacks that its numbers refer to."""

    stacks: Stacks
    finding: Finding


def located(stacks: Stacks, findings: Iterable[Finding]) -> list[Found]:
    return [Found(stacks, each) for each in findings]


def _joined(first: str, sentences: Iterable[str]) -> str:
    return " ".join([f"{first}.", *sentences]).rstrip(".")


def hang_check(scene: Scene | None) -> Check:
    if scene is None:
        return Check("hang", Outcome.NOT_CHECKED, "that takes a look at the running job")
    if scene.findings:
        return Check("hang", Outcome.FOUND, scene.findings[0].summary)
    threads = text.counted(sum(len(each.threads) for each in scene.live), "thread")
    return Check("hang", Outcome.CLEAR, _joined(f"no deadlock or stuck rank, in {threads}", scene.notes))


def overall(checks: Sequence[Check]) -> Outcome:
    """Gives the first outcome that any check has."""
    return next(each for each in Outcome if each in {check.outcome for check in checks})


def headline(findings: Sequence[Found], checks: Sequence[Check]) -> str:
    if findings:
        first = findings[0].finding
        # The summary of a failure has its cause in it.
        words = first.summary if first.time_ns else f"{first.cause.title_text}: {first.summary}"
        return f"{words[0].upper()}{words[1:]}"
    if doubts := [each for each in checks if each.outcome is Outcome.UNDECIDED]:
        # A death that has no cause matters more than a doubt about growth.
        return f"Undecided: {max(doubts, key=lambda each: each.name == 'out_of_memory').evidence}"
    clear = [_FAULTS[each.name] for each in checks if each.outcome is Outcome.CLEAR]
    if not clear:
        return "Nothing could be checked, but `tensorsnoop report` shows what the trace has"
    listed = f"{', '.join(clear[:-1])} or {clear[-1]}" if clear[1:] else clear[0]
    # A job is called healthy only if nothing was left out.
    return f"{'Healthy' if len(clear) == len(checks) else 'No findings'}: there is no sign of {listed}"


def _past_start_up(leaks: Leaks, steady: View, whole: View) -> Leaks:
    """Imports fill the heap as steadily as any leak does, so growth that has no line is judged without them."""
    if steady is whole or not leaks.verdict or not (leaks.verdict.answers or leaks.verdict.may_be_rising):
        return leaks
    return dataclasses.replace(leaks, verdict=None if is_too_brief(steady, whole) else find_leaks(steady).verdict)


def _doubting_an_uneven_rise(leaks: Leaks) -> Leaks:
    """`leaks` passes over a heap that rises unevenly. That is no ground for calling a whole job healthy."""
    if not (leaks.verdict and leaks.verdict.may_be_rising and leaks.answer is Answer.NO_LEAK):
        return leaks
    doubted = dataclasses.replace(leaks.verdict, answers={"heap_in_use": Answer.UNDECIDED})
    return dataclasses.replace(leaks, verdict=doubted)


def _growth_that_is_no_leak(leaks: Leaks, steady: View, whole: View) -> str:
    """Whoever has watched a job's memory rise must be told where it went, and not only that nothing leaks."""
    verdict = leaks.verdict
    if verdict and verdict.grew_much and steady is not whole:
        verdict = None if is_too_brief(steady, whole) else find_leaks(steady).verdict
    if not verdict or not verdict.grew_much:
        return ""
    part, size = max(verdict.growth.items(), key=lambda item: item[1])
    what = "mapped files and other memory" if part == "other" else PART_TITLES[part]
    return f". Host memory did grow, by {text.size(size)} of {what}: `leaks` says more"


class Assessment:
    """`scene` is a look at the job's threads, if one was taken."""

    def __init__(self, view: View, scene: Scene | None = None) -> None:
        self.view, recording = view, view.definitions.recording
        self.leaks = leaks = find_leaks(view) if recording.memory else None
        self.steady = steady = steady_part(view) if recording.wall else view
        # This is `leaks` with a stricter verdict on the host's memory, and the answer on leaks is drawn from it.
        self.growth = _doubting_an_uneven_rise(_past_start_up(leaks, steady, view)) if leaks else None
        self.wall = WallTime(steady) if recording.wall and not is_too_brief(steady, view) else None
        self._scene = scene
        # The waits of a job that hangs are all that hang's doing.
        self._slowness = find_slowness(self.wall) if self.wall and not (scene and scene.findings) else []
        self.findings = located(scene, scene.findings) if scene else []
        if leaks:
            self.findings[:0] = located(view, out_of_memory(view, leaks))
            self.findings += located(view, leaks_at_lines(view, leaks))
        self.findings += located(view, self._slowness)
        # Growth that has no line is often a mere effect of one of the others, as when a job keeps compiling.
        self.findings += located(view, growth_without_lines(view, self.growth) if self.growth else [])
        self.checks = [*self._memory_checks(self.growth), hang_check(scene), self._slowness_check()]

    def _memory_checks(self, leaks: Leaks | None) -> list[Check]:
        if leaks is None:
            return [Check(name, Outcome.NOT_CHECKED, "record with --memory") for name in ("leak", "out_of_memory")]
        outcomes = {Answer.LEAK: Outcome.FOUND, Answer.NO_LEAK: Outcome.CLEAR, Answer.UNDECIDED: Outcome.UNDECIDED}
        words = evidence(leaks, self.view.sites)
        if leaks.answer is Answer.NO_LEAK:
            words += _growth_that_is_no_leak(leaks, self.steady, self.view)
            if not self.view.has_heap:
                words += ". A slow leak of memory that is no tensor takes `record --heap` to find"
        elif leaks.answer is Answer.UNDECIDED and (container := holder_of_growth(self.view, leaks)):
            words += f". Meanwhile {container_text(container)}"
        return [Check("leak", outcomes[leaks.answer], words), Check("out_of_memory", *self._failure_outcome(leaks))]

    def _failure_outcome(self, leaks: Leaks) -> tuple[Outcome, str]:
        refused = f"{text.counted(leaks.overview.failure_count, 'allocation was', 'allocations were')} refused"
        if failures(leaks):
            return Outcome.FOUND, refused if leaks.overview.failure_count else "the kernel's OOM killer struck"
        if dead := next((each.process for each in leaks.overview.post_mortems), None):
            return Outcome.UNDECIDED, f"{who_text([dead])} {ending_text(dead)}, and the trace does not show why"
        if leaks.overview.failure_count:
            return Outcome.CLEAR, f"{refused}, and the job caught that and went on"
        return Outcome.CLEAR, "no allocation was refused"

    def _slowness_check(self) -> Check:
        if self.wall is None:
            is_brief = self.view.definitions.recording.wall
            words = "the job did too little besides starting or exiting" if is_brief else "record with --wall"
            return Check("slowness", Outcome.NOT_CHECKED, words)
        if self._scene and self._scene.findings:
            return Check("slowness", Outcome.NOT_CHECKED, "the job hangs")
        if self._slowness:
            return Check("slowness", Outcome.FOUND, self._slowness[0].summary)
        if not self.wall.leaders:
            live = self._scene.live[:1] if self._scene else []
            doing = (f", and {self._scene.name(each)} is {self._scene.doing(each)}" for each in live if self._scene)
            return Check("slowness", Outcome.NOT_CHECKED, f"the job is mostly idle{''.join(doing)}")
        words = _joined("none of the known causes takes a tenth of the time", sharing_note(self.wall))
        return Check("slowness", Outcome.CLEAR, words)
