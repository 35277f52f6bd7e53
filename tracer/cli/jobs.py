"""A command that is given no process lists the PyTorch jobs that it could be given."""

import click

from tracer.cli.output import print_lines


class NoTarget(click.UsageError):
    """A command that works on a process was given neither one nor anything in its place."""


def lacks_a_process(error: click.UsageError) -> bool:
    is_missing_pid = isinstance(error, click.MissingParameter) and error.param and error.param.name == "pid"
    return isinstance(error, NoTarget) or bool(is_missing_pid)


def list_jobs() -> None:
    # Commands that only read a trace must start without what reads a process.
    from tracer.reports.commands.jobs import job_lines
    from tracer.reports.parts.fitting import fitted
    from tracer.target.jobs import find_jobs

    print_lines(fitted(job_lines(*find_jobs())))
