import click

from tracer.agent.check import check_lines
from tracer.agent.daemon import run_agent
from tracer.cli.agent_file import read_settings
from tracer.cli.output import print_lines, say
from tracer.cli.signals import Signals
from tracer.target.process.access import require_root


@click.command()
@click.option(
    "-c",
    "--config",
    "path",
    default="/etc/tensorsnoop/agent.toml",
    show_default=True,
    type=click.Path(readable=False),
    metavar="FILE",
    help="The settings.",
)
@click.option("--check", is_flag=True, help="Only read the settings, and list the processes that they match.")
def agent(path: str, check: bool) -> None:
    """Trace matching processes under a budget, keep their traces, and serve metrics.

    \b
      sudo tensorsnoop agent -c agent.toml
      tensorsnoop agent -c agent.toml --check
    """
    settings = read_settings(path)
    if check:
        print_lines(check_lines(settings))
        return
    require_root()
    signals = Signals()
    run_agent(settings, say, lambda: bool(signals.received))
