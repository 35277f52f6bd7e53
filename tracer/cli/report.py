import click

from tracer.analysis.usage import SORT_KEYS
from tracer.analysis.view import View
from tracer.cli.output import limit_option, print_report
from tracer.cli.reading import reads_trace
from tracer.model.errors import Failure
from tracer.reports.usage import UsageReport


def _keys(_: click.Context, __: click.Parameter, value: str) -> list[str]:
    keys = list(dict.fromkeys(key.strip() for key in value.split(",")))
    if unknown := [key for key in keys if key not in SORT_KEYS]:
        raise click.BadParameter(f"{unknown[0]!r} is not one of {', '.join(SORT_KEYS)}")
    return keys


@click.command()
@reads_trace
@click.option(
    "-s", "--sort", "keys", default="site", callback=_keys, metavar="KEYS", help=f"Of {', '.join(SORT_KEYS)}."
)
@click.option("-g", "--callers", is_flag=True, help="Show each row's tree of callers.")
@click.option("--ops", "needs_ops", is_flag=True, help="Insist on time by op, which is shown whenever it was recorded.")
@limit_option
def report(view: View, as_json: bool, keys: list[str], callers: bool, needs_ops: bool, limit: int) -> None:
    """Show who allocates how much, and time by op.

    \b
      tensorsnoop report -g
      tensorsnoop report --sort op,device
    """
    if needs_ops and not view.definitions.recording.ops:
        raise Failure(f"{view.trace.path} has no op times", "Record again with --ops.")
    print_report(UsageReport(view, keys, callers, limit), as_json)
