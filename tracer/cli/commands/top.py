import itertools
import json
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

import click

from tracer.analysis.live import Watch
from tracer.capture.bpf.programs import require_root
from tracer.capture.options import Options
from tracer.capture.session import Session
from tracer.cli.budgeting import budget_option, sample_option
from tracer.cli.output import json_option, pid_option, print_lines, say
from tracer.cli.quantities import Seconds
from tracer.cli.signals import Signals
from tracer.log import survived
from tracer.model.errors import Failure
from tracer.reports.commands.top import ORDERS, TopReport
from tracer.reports.parts.processes import ending_text
from tracer.target.process.live import LiveProcess

_GROWTH_SECONDS = 30


def watch_reports(
    session: Session, interval: float, note: Callable[[str], None], should_stop: Callable[[], bool]
) -> Iterator[TopReport]:
    """Until the process ends."""
    tree, definitions = session.tree, session.definitions
    watch, due = Watch(definitions, max(_GROWTH_SECONDS, 6 * interval)), time.monotonic() + interval
    while not (should_stop() or tree.root_ended):
        session.wait(0 if session.is_filling else min(0.05, interval))
        tree.update()
        session.collector.gauges.read_if_due(tree.subjects)
        is_due = time.monotonic() >= due
        for chunk in session.chunks() if is_due or session.is_filling or tree.root_ended else ():
            watch.add(chunk)
            for process in definitions.processes.values():
                if process.pid == session.recording.root_pid and (ending := ending_text(process)):
                    note(f"process {process.pid} {ending}")
        if is_due and not tree.root_ended:
            due = max(due + interval, time.monotonic())
            yield TopReport(watch.snapshot(), definitions)


def _show(
    reports: Callable[[Callable[[], bool]], Iterator[TopReport]],
    notes: deque[str],
    signals: Signals,
    by: str,
    order: str,
) -> None:
    # Textual takes a while to import, and a pipe has no use for it.
    from tracer.reports.top_screen import TopScreen

    queue, stop, failures = deque[TopReport](maxlen=500), threading.Event(), list[BaseException]()
    screen = TopScreen(queue, notes, by, order)

    def collect() -> None:
        try:
            for report in reports(lambda: stop.is_set() or bool(signals.received)):
                queue.append(report)
        except BaseException as error:
            failures.append(error)
        # The last picture of a process that has died stays, for the user to read.
        while not (stop.wait(0.1) or failures or signals.received):
            pass
        if not stop.is_set():
            with survived("close the screen", RuntimeError):
                screen.call_from_thread(screen.exit)

    thread = threading.Thread(target=collect)
    thread.start()
    try:
        screen.run()
    finally:
        stop.set()
        thread.join()
    if failures:
        raise failures[0]


@click.command()
@pid_option
@click.option("--by", type=click.Choice(["site", "op"]), default="site", show_default=True, help="What a row is.")
@click.option(
    "-s",
    "--sort",
    "order",
    type=click.Choice(list(ORDERS)),
    default="live",
    show_default=True,
    help="The order of the rows.",
)
@click.option("--interval", type=Seconds(), default="1s", show_default=True, help="Between snapshots.")
@click.option("-c", "--count", type=click.IntRange(1), help="Print this many plain snapshots, and stop.")
@click.option("-n", "--limit", type=click.IntRange(1), default=15, show_default=True, help="Rows in a plain snapshot.")
@sample_option
@budget_option
@json_option
def top(
    pid: int, by: str, order: str, interval: float, count: int | None, limit: int, as_json: bool, **chosen: Any
) -> None:
    """Watch a running process's tensors. When piped, it prints plain snapshots.

    \b
      sudo tensorsnoop top -p 4242
      sudo tensorsnoop top -p 4242 --sort growth --count 10 | tail -17
    """
    require_root()
    process, signals, notes = LiveProcess.named_by_user(pid), Signals(), deque[str](maxlen=1)
    is_plain = as_json or bool(count) or not (sys.stdout.isatty() and sys.stdin.isatty())
    note = say if is_plain else notes.append
    with Session(Options(**chosen), note) as session:
        session.recording.root_pid = pid
        session.tree.follow(process, is_root=True)
        session.tree.update()
        if not session.tree.has_torch:
            raise Failure(
                f"neither process {pid} nor a child has loaded PyTorch", "Find the PID with `pgrep -af python`."
            )
        if not is_plain:
            _show(lambda should_stop: watch_reports(session, interval, note, should_stop), notes, signals, by, order)
            return
        for report in itertools.islice(watch_reports(session, interval, note, lambda: bool(signals.received)), count):
            print_lines([json.dumps(report.json(by, order))] if as_json else report.lines(by, order, limit))
