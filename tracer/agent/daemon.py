"""The agent's loop: find processes, drain their events, and keep the traces and the metrics current."""

import gc
import time
from collections import Counter
from collections.abc import Callable

from tracer.agent.discovery import Discovery
from tracer.agent.metrics import Published
from tracer.agent.rotation import Rotation, prepare_folder
from tracer.agent.server import Server
from tracer.agent.settings import Settings
from tracer.analysis.live import Watch
from tracer.capture.options import Options
from tracer.capture.session import Session
from tracer.model.tables import Chunk
from tracer.reports.parts.processes import ending_text, who_text

_RING_BYTES = 8 << 20
_FLUSH_SECONDS = 2.0
_LONGEST_WAIT_SECONDS = 0.5
_SNAPSHOT_SECONDS = 15.0
# Stacks and open libraries of processes that have gone are let go of only by starting afresh.
_MOST_STACKS = 100_000


class Agent:
    def __init__(self, settings: Settings, say: Callable[[str], None]) -> None:
        self._settings = settings
        self._say = say
        self._options = Options(
            budget=settings.budget,
            sample_bytes=settings.sample_bytes,
            native=settings.native,
            census=settings.census,
            ring_bytes=_RING_BYTES,
        )
        self._server = Server(settings)
        prepare_folder(settings.folder)
        self._totals = Published()
        self._is_ready = False

    def run(self, should_stop: Callable[[], bool]) -> None:
        while not should_stop():
            with Session(self._options, self._say) as session:
                if not self._is_ready:
                    self._say(f"serving {self._server.url}/metrics, writing to {self._settings.folder}")
                    self._is_ready = True
                self._serve(session, should_stop)
            self._totals.losses.update(session.recording.losses)
            # Its rings stay mapped until it is collected.
            del session
            gc.collect()

    def _serve(self, session: Session, should_stop: Callable[[], bool]) -> None:
        """Until it is told to stop, or has reason to start afresh."""
        settings, tree, definitions = self._settings, session.tree, session.definitions
        discovery, watch = Discovery(settings.rules), Watch(definitions, settings.growth_seconds)
        rotation, scan_at, flush_at, snapshot_at = Rotation(settings, session.collector, self._say), 0.0, 0.0, 0.0

        def flush(last: bool = False) -> None:
            rotation.turn_over_if_due()
            for chunk in session.chunks(last) if definitions.processes else ():
                rotation.write(chunk)
                watch.add(chunk)
                self._note_ends(session, chunk)

        while not should_stop() and len(definitions.stacks) < _MOST_STACKS:
            now = time.monotonic()
            if now >= scan_at:
                scan_at = now + settings.scan_seconds
                for process in discovery.new_processes(tree):
                    self._say(f"following process {process.pid}: {process.command[:200]}")
                    tree.follow(process, is_root=False)
            tree.update()
            if tree.attached:
                session.collector.gauges.read_if_due(tree.subjects)
            if now >= flush_at or session.is_filling:
                flush_at = now + min(_FLUSH_SECONDS, settings.growth_seconds / 12)
                flush()
                if now >= snapshot_at:
                    snapshot_at = now + min(_SNAPSHOT_SECONDS, settings.growth_seconds / 12)
                    self._publish(session, watch, rotation)
                if session.recording.start_ns and not (definitions.processes or tree.processes):
                    break
            session.wait(min(_LONGEST_WAIT_SECONDS, settings.scan_seconds))
        tree.silence()
        flush(last=True)
        rotation.close("signal" if should_stop() else "rotation")
        self._totals.trace_failures += rotation.failures

    def _note_ends(self, session: Session, chunk: Chunk) -> None:
        self._totals.out_of_memory += len(chunk["out_of_memory"])
        for process in session.definitions.processes.values():
            if process.ending:
                self._totals.endings[process.ending] += 1
                if process.role != "worker" or process.ending == "oom_kill":
                    self._say(f"{who_text([process])} {ending_text(process) or 'ended'}")

    def _publish(self, session: Session, watch: Watch, rotation: Rotation) -> None:
        totals = self._totals
        self._server.state = Published(
            watch.snapshot(),
            session.recording.start_ns,
            len(session.definitions.processes),
            totals.losses + Counter(session.recording.losses),
            totals.endings.copy(),
            totals.out_of_memory,
            rotation.size,
            totals.trace_failures + rotation.failures,
        )
