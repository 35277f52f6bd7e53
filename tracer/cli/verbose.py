"""`-v` prints the log of failures that were survived."""

import logging
from collections import Counter

import click

from tracer.cli.output import say
from tracer.failures import log

# A busy process can make one read fail a million times.
_REPEATS_SHOWN = 10


class _Printer(logging.Handler):
    def __init__(self) -> None:
        super().__init__()
        self._counts: Counter[tuple[str, int]] = Counter()

    def emit(self, record: logging.LogRecord) -> None:
        self._counts[record.pathname, record.lineno] += 1
        count = self._counts[record.pathname, record.lineno]
        if count <= _REPEATS_SHOWN:
            say(f"log: {record.getMessage()}{' (no more of these are shown)' if count == _REPEATS_SHOWN else ''}")


def _show_log(_: click.Context, __: click.Parameter, wanted: bool) -> None:
    if wanted:
        log.handlers = [_Printer()]
        log.setLevel(logging.DEBUG)


verbose_option = click.Option(
    ["-v", "--verbose"], is_flag=True, expose_value=False, callback=_show_log, help="Log each failure that is survived."
)
