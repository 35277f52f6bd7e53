"""The entry point, and the one place where errors become exit statuses."""

import importlib
import io
import os
import sys

import click

from tracer.cli.output import say
from tracer.model.errors import Failure

COMMANDS = (
    *("record", "top", "agent", "why", "census"),
    *("leaks", "peak", "report", "steps", "stat", "script", "diff", "query", "export"),
    *("tls", "doctor"),
)


class _Commands(click.Group):
    """Imports only the command that runs, so that reading a trace needs nothing from capture."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in COMMANDS:
            return None
        command: click.Command = getattr(importlib.import_module(f"tracer.cli.{cmd_name}"), cmd_name)
        return command


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100})
@click.version_option(package_name="tensorsnoop", prog_name="tensorsnoop")
def tensorsnoop() -> None:
    """Find which line of a running PyTorch program allocates each tensor, and what leaks.

    \b
      sudo tensorsnoop record -p PID -d 10
      tensorsnoop leaks
    """


def main() -> None:
    # NumPy's BLAS threads spin after start-up, on cores that the target needs.
    os.environ["OPENBLAS_NUM_THREADS"] = "1"
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace", write_through=False)
    try:
        tensorsnoop(prog_name="tensorsnoop")
    except (Failure, OSError) as error:
        if os.environ.get("TENSORSNOOP_DEBUG"):
            raise
        say(f"error: {error}")
        # Output that could not be written would fail again as Python exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
        sys.exit(1)
