"""`explain` puts on one screen what is wrong with a job, or what was checked and where its memory and time go."""

from collections.abc import Iterable, Iterator, Sequence

from tracer.model.losses import LOSSES
from tracer.reports.findings.assessment import Assessment, Check, Found, Outcome, headline, overall
from tracer.reports.findings.finding import Cause, finding_json, lines_of_finding, paragraph
from tracer.reports.parts import text
from tracer.reports.parts.header import Header, pointer_to
from tracer.reports.parts.outline import Outline
from tracer.reports.parts.shared import Json

_IN_FULL, _IN_BRIEF = 2, 4
_NOTES_SHOWN = 4
_ANSWERS = {Outcome.FOUND: "findings", Outcome.CLEAR: "no_findings"}
_WORDS = {Outcome.CLEAR: "no", Outcome.UNDECIDED: "undecided", Outcome.NOT_CHECKED: "not checked"}


def answer_json(findings: Sequence[Found], checks: Sequence[Check]) -> Json:
    return {
        "answer": _ANSWERS.get(overall(checks), "undecided"),
        "summary": headline(findings, checks),
        "findings": [finding_json(*each) for each in findings],
        "checks": [{"check": each.name, "outcome": each.outcome, "evidence": each.evidence} for each in checks],
    }


def _check_lines(checks: Iterable[Check]) -> Iterator[str]:
    for each in checks:
        yield from paragraph(f"{_WORDS[each.outcome]}: {each.evidence}", f"  {each.title:<16}", " " * 18)


def answer_lines(findings: Sequence[Found], checks: Sequence[Check]) -> Iterator[str]:
    if not findings:
        words = headline(findings, checks)
        yield from ("", *paragraph(f"{words}."), *_check_lines(each for each in checks if each.evidence not in words))
        return
    for number, each in enumerate(findings[:_IN_FULL], 1):
        yield from ("", *lines_of_finding(*each, number))
    if rest := findings[_IN_FULL:]:
        yield ""
    for number, each in enumerate(rest[:_IN_BRIEF], _IN_FULL + 1):
        yield from lines_of_finding(*each, number, is_brief=True)
    if rest[_IN_BRIEF:]:
        yield f"And {len(rest) - _IN_BRIEF:,} more; --json has them all."
    # Little else can be told of a job that has stopped.
    has_stopped = findings[0].finding.cause is Cause.HANG or findings[0].finding.time_ns is not None
    if not has_stopped and (doubts := [each for each in checks if each.outcome is Outcome.UNDECIDED]):
        yield from ("", *_check_lines(doubts))


class ExplainReport:
    def __init__(self, assessment: Assessment) -> None:
        self._assessment, self._view = assessment, assessment.view
        self._header = Header(self._view, assessment.leaks.overview if assessment.leaks else None)

    @property
    def _outline(self) -> Outline:
        return Outline(self._view, self._assessment.wall)

    def json(self) -> Json:
        answer = answer_json(self._assessment.findings, self._assessment.checks)
        return answer | {"trace": self._view.trace.path} | self._outline.json() | self._header.json()

    def lines(self) -> Iterator[str]:
        findings = self._assessment.findings
        # The outline reads the trace, and may come upon damage that the notes must tell of.
        outline = [] if findings else list(self._outline.lines())
        # Scanned stacks have their Python lines, which are all that is shown here.
        notes = [each for each in self._header.notes() if LOSSES["scanned_stacks"] not in each]
        yield f"# {self._header.title()}{pointer_to(notes, self._view.is_estimate)}"
        yield from answer_lines(findings, self._assessment.checks)
        yield from outline
        if notes:
            yield from ("", *notes[:_NOTES_SHOWN])
        if more := len(notes[_NOTES_SHOWN:]):
            yield f"# {text.counted(more, 'more note')}: see `tensorsnoop stat`"
