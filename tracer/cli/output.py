"""The one way out to the terminal, so that nothing from a target reaches it raw."""

import contextlib
import json
import sys
from collections.abc import Iterable
from typing import Any, Protocol

import click

from tracer.reports.text import clean

DEFAULT_TRACE = "tensorsnoop.data"

pid_option = click.option(
    "-p", "--pid", type=click.IntRange(1), required=True, metavar="PID", help="The process to read."
)
limit_option = click.option(
    "-n", "--limit", type=click.IntRange(1), default=25, show_default=True, help="Rows to show; JSON has all."
)
json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")


class Report(Protocol):
    def json(self) -> dict[str, Any]: ...
    def lines(self) -> Iterable[str]: ...


def say(message: str) -> None:
    # A recording must outlive its terminal.
    with contextlib.suppress(OSError):
        print(f"tensorsnoop: {clean(message)}", file=sys.stderr, flush=True)


def print_lines(lines: Iterable[str]) -> None:
    sys.stdout.writelines(f"{clean(line)}\n" for line in lines)
    sys.stdout.flush()


def print_report(report: Report, as_json: bool) -> None:
    print_lines(json.dumps(report.json(), indent=1).split("\n") if as_json else report.lines())
