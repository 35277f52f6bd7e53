"""One recording, from the first probe to the last block."""

import copy
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from tracer.capture.bpf.perf_events import sample_threads
from tracer.capture.holders import find_holdings
from tracer.capture.options import Options
from tracer.capture.processes.attachment import close_links
from tracer.capture.processes.tree import Tree
from tracer.capture.session import Session
from tracer.model.errors import Failure
from tracer.model.losses import lost_events
from tracer.store.output import Output
from tracer.store.writer import Writer
from tracer.target.process.interpreter import is_python
from tracer.target.process.live import LiveProcess

_FLUSH_SECONDS = 0.5
_IDLE_SECONDS = 0.05
_WAITING_SECONDS = 0.02
_STARTING_SECONDS = 1.0
_NAMING_SECONDS = 20.0
_DEFAULT_WAIT_SECONDS = 30.0


@dataclass(frozen=True)
class Progress:
    seconds: float
    processes: int
    allocations: int
    ops: int
    samples: int
    lost_events: int
    file_bytes: int


class Console(Protocol):
    def say(self, message: str) -> None: ...
    def show(self, progress: Progress) -> None: ...


class Recorder:
    def __init__(self, output: Output, options: Options, console: Console) -> None:
        self._output = output
        self._options = options
        self._console = console
        self._session = Session(options, console.say)
        self._collector = self._session.collector
        self.recording = self._session.recording
        self._writer: Writer | None = None
        self._attached_at: float | None = None
        self._saw_python = False

    def record(self, root: LiveProcess, launched: bool, interruptions: Callable[[], int]) -> Progress:
        self.recording.root_pid, self.recording.launched = root.pid, launched
        with self._session as session:
            tree, hertz = session.tree, self._options.cpu_hertz
            tree.follow(root, is_root=True)
            for process in tree.processes if hertz else ():
                session.cleanup.callback(close_links, sample_threads(process, session.programs.sampler(), hertz))
            session.cleanup.callback(lambda: self._writer.close() if self._writer else None)
            reason = self._run(tree, interruptions)
            if not self._writer:
                raise _never_attached(root.pid, reason)
            earlier = interruptions()
            progress = self._finish(tree, reason, lambda: interruptions() > earlier)
            self._writer.write_notes()
            return progress

    def _finish(self, tree: Tree, reason: str, give_up: Callable[[], bool]) -> Progress:
        # A child may have exited since the last look.
        tree.update()
        collector, holders = self._collector, self._options.holders and not tree.root_ended
        if self._options.budget:
            collector.census.stop.set()
        elif collector.census.is_scanning:
            self._console.say("finishing the census; Ctrl-C cuts it short")
        if collector.tensors:
            self._flush()
            collector.tensors.look_at_all()
        while collector.is_reading:
            if give_up():
                collector.census.stop.set()
            time.sleep(_WAITING_SECONDS)
            tree.update()
            self._flush()
        if self._options.memory:
            collector.gauges.read_now(tree.subjects)
        if not holders:
            tree.silence()
        self._flush(last=True)
        progress = self._progress(tree)
        if holders:
            self._console.say("finding what holds the tensors")
            losses, processes = dict(self.recording.losses), copy.deepcopy(collector.definitions.processes)
            collector.definitions.holdings = find_holdings(collector, tree.update)
            tree.silence()
            # What happened meanwhile is no part of the trace.
            self.recording.losses, collector.definitions.processes = losses, processes
            self.recording.holders = True
        elif self._options.holders:
            collector.warn("the process exited, so nothing holds its tensors any more; use -d or Ctrl-C with --holders")
        collector.details.native_frames.finish(_NAMING_SECONDS, give_up)
        self.recording.stopped_by = reason
        return progress

    def _run(self, tree: Tree, interruptions: Callable[[], int]) -> str:
        began = flushed = time.monotonic()
        said: set[str] = set()
        while not interruptions():
            tree.update()
            now = time.monotonic()
            if not self._writer and self._collector.definitions.processes:
                definitions, live = self._collector.definitions, self._collector.checkpoint
                self._writer = Writer(self._output, definitions, live, self._options.max_size)
            if tree.root_ended:
                return "exit"
            if self._writer and self._options.memory:
                self._collector.gauges.read_if_due(tree.subjects)
            # Until the census is in, nothing that is seen of an older tensor can be tied to its block.
            is_settling = self._attached_at is None and self._options.tensors and self._collector.is_reading
            if self._attached_at is None and tree.attached and not tree.awaits_ops and not is_settling:
                if self._options.memory:
                    self._collector.gauges.read_now(tree.subjects)
                self._announce(tree)
                now = self._attached_at = time.monotonic()
            if self._attached_at is None:
                if (excuse := self._excuse(tree, now - began)) and excuse not in said:
                    said.add(excuse)
                    self._console.say(excuse)
                if not tree.has_torch and now - began > self._patience():
                    return "wait"
            left = _IDLE_SECONDS
            if self._attached_at is not None and self._options.duration is not None:
                left = self._attached_at + self._options.duration - now
                if left <= 0:
                    return "duration"
            if self._writer and (
                now - flushed >= (_IDLE_SECONDS if is_settling else _FLUSH_SECONDS) or self._session.is_filling
            ):
                flushed = now
                self._flush()
                self._console.show(self._progress(tree))
            else:
                self._session.wait(min(left, _WAITING_SECONDS if tree.is_waiting else _IDLE_SECONDS))
        return "signal"

    def _patience(self) -> float:
        """Whoever gives a duration expects an end, even if torch never comes."""
        if self._options.wait is not None:
            return self._options.wait
        if self._options.duration is None or self.recording.launched:
            return float("inf")
        return _DEFAULT_WAIT_SECONDS

    def _excuse(self, tree: Tree, waited: float) -> str | None:
        """Why the probes are not live yet."""
        pid = self.recording.root_pid
        if tree.has_torch:
            slow = tree.awaits_ops and waited > 0.5
            return "finding the ops in this build of PyTorch; the next time is faster" if slow else None
        if self.recording.launched:
            return None
        self._saw_python = self._saw_python or any(map(is_python, tree.processes))
        if self._saw_python:
            return f"waiting for process {pid} to import torch"
        # A script that has only just started may be about to run Python.
        if self._options.wait is None and waited > _STARTING_SECONDS:
            raise Failure(
                f"process {pid} is not a PyTorch process: neither it nor a child has Python or libc10",
                "Find the PID with `pgrep -af python`, or use --wait if it will start one.",
            )
        return None

    def _announce(self, tree: Tree) -> None:
        records = list(self._collector.definitions.processes.values())
        others = f" ({tree.attached} processes have torch)" if tree.attached > 1 else ""
        self._console.say(f"attached to {self.recording.root_pid}{others}, writing {self._output.path}")
        for record in records:
            if record.gap_start_ns is not None:
                gap = ((record.ops_attached_ns or record.attached_ns) - record.gap_start_ns) / 1e6
                self._console.say(
                    f"gap: process {record.pid} had torch for up to {gap:.0f} ms before all probes were live"
                )

    def _flush(self, last: bool = False) -> None:
        assert self._writer
        for chunk in self._session.chunks(last):
            self._writer.write(chunk)
        if self._writer.outgrew_limit:
            self._collector.warn("the stacks and live blocks alone need more room than --max-size gives")

    def _progress(self, tree: Tree) -> Progress:
        return Progress(
            (self._collector.time_ns - self.recording.start_ns) / 1e9,
            tree.attached,
            self._collector.allocations,
            self._collector.ops,
            self._collector.samples,
            lost_events(self.recording.losses),
            self._writer.size if self._writer else 0,
        )


def _never_attached(pid: int, reason: str) -> Failure:
    what = {"exit": "exited without loading", "wait": "did not, in the time allowed, load"}.get(
        reason, "had not loaded"
    )
    return Failure(
        f"process {pid} {what} PyTorch, so nothing was recorded",
        "Check that it is the PyTorch process; --wait sets how long to wait for `import torch`.",
    )
