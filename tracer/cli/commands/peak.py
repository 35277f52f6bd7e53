import click

from tracer.analysis.replay.view import View
from tracer.cli.options import limit_option
from tracer.cli.output import print_report
from tracer.cli.reading import reads_trace, require_keys, require_memory, sort_option
from tracer.reports.commands.peak import PeakReport


@click.command()
@reads_trace
@sort_option
@limit_option
def peak(view: View, as_json: bool, keys: list[str], limit: int) -> None:
    """Show what was live at the high-water mark.

    \b
      tensorsnoop peak
      tensorsnoop peak --sort category,module
      tensorsnoop peak --device cuda:1 --since 30s
    """
    require_memory(view)
    require_keys(view, keys)
    print_report(PeakReport(view, limit, keys), as_json)
