"""Defines a finding, and renders it."""

import enum
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from tracer.model.definitions import NO_STACK, Line
from tracer.reports.parts import fitting, text
from tracer.reports.parts.shared import Json, Stacks, site_json, site_with_source


class Cause(enum.StrEnum):
    HANG = "hang"
    STRAGGLER = "straggler"
    DATA_WAIT = "data_wait"
    GIL = "gil"
    GC = "gc"
    COMPILE = "compile"
    THREADS = "threads"
    THROTTLED = "throttled"
    GPU_SYNC = "gpu_sync"


@dataclass(frozen=True)
class Finding:
    cause: Cause
    summary: str
    advice: str
    pid: int
    rank: int | None
    host: str
    stack: int = NO_STACK  # Its site is the line to change.
    share: float | None = None  # Of the time of the thread that it holds up.
    evidence: tuple[str, ...] = ()
    line: Line | None = None  # The line to change, where that is in no stack.


def finding_json(stacks: Stacks, finding: Finding) -> Json:
    words = {"cause": str(finding.cause), "summary": finding.summary, "advice": finding.advice}
    who = {"pid": finding.pid, "rank": finding.rank, "host": finding.host, "holder": None}
    site = site_json(stacks, finding.stack) | ({"language": "python", **finding.line._asdict()} if finding.line else {})
    return words | who | site | {"share": finding.share, "evidence": list(finding.evidence)}


def paragraph(words: str, first: str = "", rest: str = "") -> list[str]:
    """Wraps text that may have names from the target in it."""
    return fitting.paragraph(text.clean(words), first, rest)


def finding_lines(stacks: Stacks, findings: Sequence[Finding]) -> Iterator[str]:
    for number, finding in enumerate(findings, 1):
        yield from ("", *paragraph(finding.summary, f"{number}. {finding.cause}: ", "   "))
        if line := finding.line:
            function = f" in {line.name}" if line.name else ""
            yield f"   Line: {text.short_path(line.file)}:{line.line}{function}: {line.source or ''}"
        elif stacks.sites.frame(finding.stack):
            yield f"   Line: {site_with_source(stacks.sites, finding.stack)}"
        for each in finding.evidence:
            yield from paragraph(each, "   ", "     ")
        yield from paragraph(finding.advice, "   Cure: ", "     ")


def number_ranges(numbers: Iterable[int]) -> str:
    """Writes 0, 1, 2 and 5 as "0-2, 5"."""
    runs: list[list[int]] = []
    for number in sorted(set(numbers)):
        if runs and runs[-1][1] == number - 1:
            runs[-1][1] = number
        else:
            runs.append([number, number])
    return ", ".join(str(low) if low == high else f"{low}-{high}" for low, high in runs)


def ranks_text(ranks: Iterable[int]) -> str:
    distinct = set(ranks)
    return f"{'rank' if len(distinct) == 1 else 'ranks'} {number_ranges(distinct)}"
