import json
import math
import sys
import threading
import time
from collections import deque
from collections.abc import Callable
from typing import Any

import click

from tracer.analysis.live import Watch
from tracer.capture.options import Options
from tracer.capture.session import Session, Sink
from tracer.cli.options import (
    budget_option,
    heap_budget_option,
    heap_option,
    json_option,
    pid_option,
    sample_option,
    settle_heap,
)
from tracer.cli.output import print_lines, say
from tracer.cli.quantities import Seconds
from tracer.cli.signals import Signals
from tracer.failures import Failure, survived
from tracer.model.tables import Chunk
from tracer.reports.commands.top import ORDERS, TopReport
from tracer.reports.parts.processes import ending_text
from tracer.target.process.access import require_root
from tracer.target.process.live import FIND_THE_PID, LiveProcess

_GROWTH_SECONDS = 30
# The first snapshot waits at most this long for the census, which takes longer in a job of very many processes.
_CENSUS_SECONDS = 10
# A function `watch(show, should_stop)` that runs the session, and calls `show` with each report.
_Watcher = Callable[[Callable[[TopReport], None], Callable[[], bool]], None]


class TopSink(Sink):
    """Hands a report to `show` in each period, `count` times if that is given."""

    def __init__(self, session: Session, interval: float, show: Callable[[TopReport], None], count: int | None) -> None:
        self._session, self._show = session, show
        self._left = count or math.inf
        self._has_shown = False
        self._watch = Watch(session.definitions, max(_GROWTH_SECONDS, 6 * interval))

    def update(self) -> str | None:
        return None if self._left else "count"

    def write(self, chunk: Chunk) -> None:
        self._watch.add(chunk)
        for process in chunk.ended.values():
            if process.pid == self._session.recording.root_pid and (ending := ending_text(process)):
                self._session.capture.say(f"process {process.pid} {ending}")

    def _is_too_early(self, awaits_census: bool) -> bool:
        """Tells whether the first snapshot must wait, as the job would seem to hold nothing."""
        if (ready_at := self._session.ready_at) is None:
            return True
        # A budget spreads the census over far longer than anyone would wait.
        is_paced = self._session.capture.options.reading_budget
        return awaits_census and not is_paced and time.monotonic() < ready_at + _CENSUS_SECONDS

    def tick(self) -> None:
        awaits_census = any(each.awaits_census for each in self._session.capture.processes.values())
        if self._has_shown or not self._is_too_early(awaits_census):
            self._show(TopReport(self._watch.snapshot(), self._session.definitions, awaits_census))
            self._left, self._has_shown = self._left - 1, True


def _run_screen(watch: _Watcher, notes: deque[str], signals: Signals, by: str, order: str) -> None:
    """Runs the interactive screen on this thread, and the session on another."""
    # Textual takes a while to import, and a pipe has no use for it.
    from tracer.reports.top_screen import TopScreen

    queue: deque[TopReport] = deque(maxlen=500)
    stop = threading.Event()
    failures: list[BaseException] = []
    screen = TopScreen(queue, notes, by, order)

    def collect() -> None:
        try:
            watch(queue.append, stop.is_set)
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
@click.option("--interval", type=Seconds(), default="1s", show_default=True, help="The time between snapshots.")
@click.option("-c", "--count", type=click.IntRange(1), help="Print this many plain snapshots, and stop.")
@click.option("-n", "--limit", type=click.IntRange(1), default=15, show_default=True, help="Rows in a plain snapshot.")
@sample_option
@budget_option
@heap_option
@heap_budget_option
@json_option
def top(
    pid: int, by: str, order: str, interval: float, count: int | None, limit: int, as_json: bool, **chosen: Any
) -> None:
    """Watch a running process's tensors. When piped, it prints plain snapshots.

    \b
      sudo tensorsnoop top -p 4242
      sudo tensorsnoop top -p 4242 --sort growth --count 10 | tail -17
    """
    settle_heap(chosen)
    require_root()
    process, signals, notes = LiveProcess.named_by_user(pid), Signals(), deque[str](maxlen=1)
    is_plain = as_json or bool(count) or not (sys.stdout.isatty() and sys.stdin.isatty())
    session = Session(Options(**chosen), say if is_plain else notes.append)

    def watch(show: Callable[[TopReport], None], should_stop: Callable[[], bool]) -> None:
        session.sinks.append(TopSink(session, interval, show, count))
        session.run(lambda: should_stop() or bool(signals.received), interval)
        session.flush()

    def print_plain(report: TopReport) -> None:
        print_lines([json.dumps(report.json(by, order))] if as_json else report.lines(by, order, limit))

    with session:
        session.follow(process, is_root=True)
        if not session.attacher.has_torch:
            raise Failure(f"neither process {pid} nor a child has loaded PyTorch", FIND_THE_PID)
        if is_plain:
            watch(print_plain, lambda: False)
        else:
            _run_screen(watch, notes, signals, by, order)
