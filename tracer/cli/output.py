"""This is the one way out to the terminal, so that nothing from a target reaches it raw."""

import json
import os
import sys
from collections.abc import Iterable, Iterator
from typing import Any, Protocol

from tracer.cli import pager, progress
from tracer.cli.colour import coloured, wants_colour
from tracer.failures import survived
from tracer.reports.parts.fitting import fitted
from tracer.reports.parts.text import clean


class Report(Protocol):
    def json(self) -> dict[str, Any]: ...
    def lines(self) -> Iterable[str]: ...


def say(message: str) -> None:
    line = f"tensorsnoop: {clean(message)}"
    # A recording must outlive its terminal.
    with survived("print a message", OSError):
        progress.make_way()
        print(coloured(line) if wants_colour(sys.stderr) else line, file=sys.stderr, flush=True)


def _finished(lines: Iterable[str]) -> Iterator[str]:
    # What goes into a pipe may come out on the terminal, where a bar would be drawn over it.
    is_unseen, has_colour = os.path.isfile("/dev/stdout"), wants_colour(sys.stdout)
    for number, line in enumerate(map(clean, lines)):
        if number == 0 and not is_unseen:
            progress.make_way(for_good=True)
        yield f"{coloured(line) if has_colour else line}\n"


def print_lines(lines: Iterable[str]) -> None:
    pager.write(_finished(lines))


def print_report(report: Report, as_json: bool) -> None:
    print_lines(json.dumps(report.json(), indent=1).split("\n") if as_json else fitted(map(clean, report.lines())))


def print_and_gate(report: Report, as_json: bool, excess: str | None) -> None:
    """Prints a report, and then exits with status 3 if `excess` tells of something over its limit."""
    # The status stands even if whoever reads the report has stopped.
    with survived("print the whole report", BrokenPipeError):
        print_report(report, as_json)
    if excess:
        say(excess)
        sys.exit(3)
