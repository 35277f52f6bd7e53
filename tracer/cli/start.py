"""This is what the `tensorsnoop` script runs. It imports little, as it must cope with the other imports failing."""

import os
import signal
import sys

from tracer.cli.limits import causes_of, limit_behind


def main() -> None:
    # Until a command runs there is nothing to put in order, and a KeyboardInterrupt in an import prints a traceback.
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    # Under sudo, root's bytecode would keep a user from upgrading or removing their own installation.
    if os.stat(__file__).st_uid != os.geteuid():
        sys.dont_write_bytecode = True
    try:
        from tracer.cli import main as commands

        commands.main()
    except (Exception, KeyboardInterrupt) as error:
        if any(isinstance(each, KeyboardInterrupt) for each in causes_of(error)):
            sys.exit(128 + signal.SIGINT)
        if os.environ.get("TENSORSNOOP_DEBUG") or not (message := limit_behind(error)):
            raise
        sys.exit(f"tensorsnoop: error: {message}")
