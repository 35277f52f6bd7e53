import click

from tracer.analysis.replay.view import View
from tracer.cli.options import limit_option
from tracer.cli.output import print_report
from tracer.cli.reading import reads_trace, require_memory
from tracer.reports.commands.steps import StepsReport


@click.command()
@reads_trace
@limit_option
def steps(view: View, as_json: bool, limit: int) -> None:
    """Find the program's loop, and show each step's time, peak and growth.

    \b
      tensorsnoop steps
      tensorsnoop steps --since -10s --pid 4242
    """
    if not view.definitions.recording.wall:
        require_memory(view)
    print_report(StepsReport(view, limit), as_json)
