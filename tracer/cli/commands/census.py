import click

from tracer.capture.bpf.programs import require_root
from tracer.cli.options import json_option, limit_option, pid_option
from tracer.cli.output import print_report
from tracer.reports.commands.census import CensusReport
from tracer.target.process.live import LiveProcess
from tracer.target.pytorch.census import take_census


@click.command()
@pid_option
@limit_option
@json_option
def census(pid: int, limit: int, as_json: bool) -> None:
    """List the storages that a running process has now.

    \b
      sudo tensorsnoop census -p 4242
    """
    require_root()
    print_report(CensusReport(take_census(LiveProcess.named_by_user(pid), named=True), limit), as_json)
