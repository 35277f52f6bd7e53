"""Declares the options that several commands share."""

import click

from tracer.cli.quantities import Percent, Size

SAMPLE_BYTES = Size(0, 1 << 32)


sample_option = click.option(
    "--sample-bytes", type=SAMPLE_BYTES, default="0", help="Record one allocation in about this many bytes."
)
budget_option = click.option(
    "--budget",
    type=Percent(),
    callback=lambda _, __, value: value or 0.0,
    help="Slow no thread by more than this, such as 1%, by detaching between windows.",
)

DEFAULT_TRACE = "tensorsnoop.data"
pid_option = click.option(
    "-p", "--pid", type=click.IntRange(1), required=True, metavar="PID", help="The process to read."
)
limit_option = click.option(
    "-n", "--limit", type=click.IntRange(1), default=25, show_default=True, help="Rows to show; JSON has all."
)
json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")

follow_option = click.option("--follow/--no-follow", default=True, help="Cover its children too. [default: on]")
