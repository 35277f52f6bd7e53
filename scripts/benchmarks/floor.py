"""Attaches a recording's probes with empty programs, to measure the cost of the traps alone."""

import contextlib
import os
import time

from tracer.capture.options import Options
from tracer.capture.session import Session
from tracer.target.process.live import LiveProcess


@contextlib.contextmanager
def empty_probes(pid, tensors):
    with Session(Options(census=False, ops=tensors, tensors=tensors), print) as session:
        programs = session.capture.programs
        for name in (name for part in programs.assembly.wanted for name in part.uprobes):
            os.dup2(programs.loaded["empty"], programs.loaded[name], inheritable=False)
        session.follow(LiveProcess(pid), is_root=True)
        while not session.attached or session.attacher.is_searching:
            time.sleep(0.01)
            session.update()
        yield
