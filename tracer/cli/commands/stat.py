import click

from tracer.analysis.replay.view import View
from tracer.cli.output import print_report
from tracer.cli.reading import reads_trace
from tracer.reports.commands.stat import StatReport


@click.command()
@reads_trace
def stat(view: View, as_json: bool) -> None:
    """Show a trace's totals, devices and processes.

    \b
      tensorsnoop stat
      tensorsnoop stat --pid 4242 --json
    """
    print_report(StatReport(view), as_json)
