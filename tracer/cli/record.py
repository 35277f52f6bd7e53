import contextlib
import os
import signal
import subprocess
import sys
import time

import click

from tracer.capture.launch import launch, sudo_caller
from tracer.capture.programs import DEFAULT_RING_BYTES, require_root
from tracer.capture.recorder import Options, Progress, Recorder
from tracer.cli.output import DEFAULT_TRACE, say
from tracer.cli.quantities import Seconds, Size
from tracer.model.errors import Failure
from tracer.model.losses import LOSSES
from tracer.reports import text
from tracer.store.output import Output
from tracer.target.process import LiveProcess


def _summary(progress: Progress) -> str:
    ops = f", {text.counted(progress.ops, 'op')}" if progress.ops else ""
    events = f"{text.counted(progress.allocations, 'allocation')}{ops}, {progress.lost_events:,} lost"
    return f"{progress.seconds:.1f} s, {events}, {text.size(progress.file_bytes)}"


class _Console:
    """The status line leaves the cursor at its start, so that other output replaces it."""

    def __init__(self) -> None:
        self._is_terminal = sys.stderr.isatty()

    def _status(self, line: str) -> None:
        if self._is_terminal:
            with contextlib.suppress(OSError):
                columns = os.get_terminal_size(2).columns or 80
                print(f"\r\033[K{line[: columns - 1]}\r", end="", file=sys.stderr, flush=True)

    def say(self, message: str) -> None:
        self._status("")
        say(message)

    def show(self, progress: Progress) -> None:
        self._status(
            f"recording {text.counted(progress.processes, 'process', 'processes')}: {_summary(progress)}"
        )


class _Signals:
    def __init__(self) -> None:
        self.received: list[int] = []
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            # Under nohup, a hang-up stays ignored.
            if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:
                signal.signal(number, lambda number, _: self.received.append(number))


def _await(child: subprocess.Popen[bytes], signals: _Signals, console: _Console) -> int:
    """The command's status as a shell gives it. A further signal ends the wait, and leaves it running."""
    earlier, began = len(signals.received), time.monotonic()
    while child.poll() is None:
        if len(signals.received) > earlier:
            return 128 + signals.received[-1]
        if time.monotonic() > began + 1:
            console.say(f"waiting for process {child.pid} to exit")
            began = float("inf")
        time.sleep(0.01)
    return child.returncode if child.returncode >= 0 else 128 - child.returncode


def _report(recorder: Recorder, progress: Progress, path: str, console: _Console) -> None:
    for name, count in recorder.recording.losses.items():
        console.say(f"warning: {count:,} {LOSSES[name]}")
    flag = "" if path == DEFAULT_TRACE else f" -i {path}"
    console.say(f"wrote {path}: {_summary(progress)}. Next: tensorsnoop leaks{flag}")


@click.command(context_settings={"allow_interspersed_args": False})
@click.option("-p", "--pid", type=click.IntRange(1), metavar="PID", help="The process to attach to.")
@click.option("-d", "--duration", type=Seconds(), help="Stop this long after the probes are live.")
@click.option(
    "-o", "--output", "path", default=DEFAULT_TRACE, show_default=True, metavar="FILE", help="The trace."
)
@click.option("--ops", is_flag=True, help="Record the start and end of every op too.")
@click.option(
    "--max-size", type=Size(least=16 << 10), help="Keep only the newest data, in a file of this size."
)
@click.option(
    "--wait", type=Seconds(), help="How long to wait for `import torch`. [default: 30s with -p and -d]"
)
@click.option(
    "--buffer-size",
    type=Size(4 << 10, 1 << 30),
    default=f"{DEFAULT_RING_BYTES >> 20}M",
    show_default=True,
    help="The kernel's buffer for events.",
)
@click.argument("command", nargs=-1, type=click.UNPROCESSED)
def record(
    pid: int | None,
    duration: float | None,
    path: str,
    ops: bool,
    max_size: int | None,
    wait: float | None,
    buffer_size: int,
    command: tuple[str, ...],
) -> None:
    """Record a running process, or a command, with its children.

    \b
      sudo tensorsnoop record -p 4242 -d 10
      sudo tensorsnoop record --ops -- venv/bin/python train.py
    """
    if (pid is None) == (not command):
        raise click.UsageError("give either -p PID or a command after --")
    require_root()
    signals, console = _Signals(), _Console()
    root = LiveProcess.named_by_user(pid) if pid else None
    recorder = Recorder(
        Output(path, sudo_caller()), Options(duration, wait, ops, max_size, buffer_size), console
    )
    if root:
        _report(recorder, recorder.record(root, False, lambda: bool(signals.received)), path, console)
        return
    if signals.received:
        raise click.Abort
    child = launch(command)
    try:
        _report(
            recorder,
            recorder.record(LiveProcess(child.pid), True, lambda: bool(signals.received)),
            path,
            console,
        )
    except Failure as failure:
        console.say(f"error: {failure}")
    sys.exit(_await(child, signals, console))
