import click

from tracer.cli.options import folding_limit_option, follow_option, json_option, pid_option
from tracer.cli.output import print_report
from tracer.reports.commands.census import SORT_KEYS, CensusReport
from tracer.target.family import read_family
from tracer.target.process.live import LiveProcess
from tracer.target.pytorch.census import named_census


@click.command()
@pid_option
@follow_option
@click.option("-s", "--sort", "key", type=click.Choice(SORT_KEYS), default="shape", help="What to total by.")
@folding_limit_option
@json_option
def census(pid: int, follow: bool, key: str, limit: int | None, as_json: bool) -> None:
    """List the storages that a running process and its children have now.

    \b
      tensorsnoop census -p 4242
      tensorsnoop census -p 4242 --sort layer
    """
    family = read_family(LiveProcess.named_by_user(pid), follow, named_census)
    print_report(CensusReport(pid, family, limit, key), as_json)
