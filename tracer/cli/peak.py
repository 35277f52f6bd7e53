import click

from tracer.analysis.view import View
from tracer.cli.output import limit_option, print_report
from tracer.cli.reading import reads_trace, require_memory
from tracer.reports.peak import PeakReport


@click.command()
@reads_trace
@limit_option
def peak(view: View, as_json: bool, limit: int) -> None:
    """Show what was live at the high-water mark.

    \b
      tensorsnoop peak
      tensorsnoop peak --device cuda:1 --since 30s
    """
    require_memory(view)
    print_report(PeakReport(view, limit), as_json)
