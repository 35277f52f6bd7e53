import click

from tracer.capture.bpf.programs import require_root
from tracer.cli.options import json_option, limit_option, pid_option
from tracer.cli.output import print_report
from tracer.reports.commands.why import WhyReport
from tracer.target.holders import find_holders
from tracer.target.process.live import LiveProcess


@click.command()
@pid_option
@limit_option
@json_option
def why(pid: int, limit: int, as_json: bool) -> None:
    """Show what holds the tensors of a running process.

    \b
      sudo tensorsnoop why -p 4242
    """
    require_root()
    print_report(WhyReport(find_holders(LiveProcess.named_by_user(pid)), limit), as_json)
