import click

from tracer.analysis.view import View
from tracer.cli.output import limit_option, print_report
from tracer.cli.quantities import Size
from tracer.cli.reading import reads_trace, require_memory
from tracer.reports.leaks import LeaksReport


@click.command()
@reads_trace
@click.option("--min-growth", type=Size(), default="1MiB", show_default=True, help="Over the whole recording.")
@limit_option
def leaks(view: View, as_json: bool, min_growth: int, limit: int) -> None:
    """Name the lines whose tensors keep growing.

    \b
      tensorsnoop leaks
      tensorsnoop leaks --since 1m --min-growth 64k
    """
    require_memory(view)
    print_report(LeaksReport(view, min_growth, limit), as_json)
