import click

from tracer.analysis.replay.view import View
from tracer.cli.options import folding_limit_option
from tracer.cli.output import print_report
from tracer.cli.reading import reads_trace, require_keys, sort_option
from tracer.failures import Failure
from tracer.reports.commands.usage import UsageReport


@click.command()
@reads_trace
@sort_option
@click.option("-g", "--callers", is_flag=True, help="Show each row's tree of callers.")
@click.option("--ops", "needs_ops", is_flag=True, help="Fail if the trace has no op times.")
@folding_limit_option
def report(view: View, as_json: bool, keys: list[str], callers: bool, needs_ops: bool, limit: int | None) -> None:
    """Show who allocates how much, where the time goes, and with --wall why.

    \b
      tensorsnoop report -g
      tensorsnoop report --sort op,shape
      tensorsnoop report --sort rank -i rank0.data -i rank1.data
    """
    require_keys(view, keys)
    if needs_ops and not view.definitions.recording.ops:
        raise Failure(f"{view.trace.path} has no op times", "Record again with --ops.")
    print_report(UsageReport(view, keys, callers, limit), as_json)
