import click

from tracer.analysis.replay.view import View
from tracer.cli.output import print_lines, say
from tracer.cli.reading import reads_trace
from tracer.reports.commands.script import ScriptReport
from tracer.reports.parts.header import warnings


@click.command()
@reads_trace
@click.option("-g", "--stacks", is_flag=True, help="Print each allocation's stack. JSON always has it.")
def script(view: View, as_json: bool, stacks: bool) -> None:
    """List every allocation and op.

    \b
      tensorsnoop script --since 2s --until 2.1s -g
      tensorsnoop script --json | jq 'select(.state == "live")'
    """
    report = ScriptReport(view, stacks)
    print_lines(report.json_lines() if as_json else report.lines())
    if as_json:
        for warning in warnings(view):
            say(f"warning: {warning}")
