"""This is what the `tensorsnoop` script runs. It imports little, as it must cope with the other imports failing."""

import gc
import os
import signal
import sys

from tracer.cli.limits import causes_of, limit_behind
from tracer.failures import survived


def _leave_the_installation_to_its_owner() -> None:
    """Under sudo, root's folders of bytecode would keep a user from upgrading or removing what they installed."""
    if (installed := os.stat(__file__)).st_uid != 0:
        sys.dont_write_bytecode = True
        # Python made these two on its way here.
        for package in (os.path.dirname(__file__), os.path.dirname(os.path.dirname(__file__))):
            with survived("hand over a folder of bytecode", OSError):
                os.lchown(f"{package}/__pycache__", installed.st_uid, installed.st_gid)


def main() -> None:
    # Until a command runs there is nothing to put in order, and a KeyboardInterrupt in an import prints a traceback.
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    if os.geteuid() == 0:
        _leave_the_installation_to_its_owner()
    try:
        from tracer.cli import main as commands

        commands.main()
    except (Exception, KeyboardInterrupt) as error:
        if any(isinstance(each, KeyboardInterrupt) for each in causes_of(error)):
            sys.exit(128 + signal.SIGINT)
        if os.environ.get("TENSORSNOOP_DEBUG") or not (message := limit_behind(error)):
            raise
        sys.exit(f"tensorsnoop: error: {message}")
    finally:
        # Python would take seconds to collect a large recording's objects as it exits.
        gc.freeze()
