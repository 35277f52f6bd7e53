import click

from tracer.cli.options import follow_option, json_option, limit_option, pid_option
from tracer.cli.output import print_report
from tracer.reports.commands.why import WhyReport
from tracer.target.family import read_family
from tracer.target.holders import find_holders
from tracer.target.process.live import LiveProcess


@click.command()
@pid_option
@follow_option
@limit_option
@json_option
def why(pid: int, follow: bool, limit: int, as_json: bool) -> None:
    """Show what holds the tensors of a running process and its children.

    \b
      tensorsnoop why -p 4242
    """
    family = read_family(LiveProcess.named_by_user(pid), follow, find_holders)
    print_report(WhyReport(pid, family, limit), as_json)
