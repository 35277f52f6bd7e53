"""Bytes saved from the kernel's ring give the collector the same blocks as the ring itself."""

import contextlib

from saved_rings import Replayed

from tracer.capture.options import Options
from tracer.capture.session import Session
from tracer.capture.sources.blocks import Blocks
from tracer.target.process.live import LiveProcess


def test_saved_bytes_give_the_same_lifetimes(live):
    target, real, saved = live.start("steps.py", "mlp"), Replayed([Blocks]), Replayed([Blocks])
    with Session(Options(census=False, native=False), print) as session, contextlib.closing(saved.collector):
        session.follow(LiveProcess(target.pid), is_root=True)
        target.ask("run 10")
        session.silence()
        saved.begin(1, session.collector.time_ns)
        saved.feed(session.capture.programs.events.save())
        session.collector.drain(real.chunks.append)
    assert len(real.lifetimes()) > 500
    assert saved.lifetimes() == real.lifetimes()
