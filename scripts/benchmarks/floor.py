"""A program that does nothing, on the allocator's sites: the cost of the trap alone."""

import contextlib
import os

from tracer.capture.bpf import syscall
from tracer.target.image import Inspector
from tracer.target.process.live import LiveProcess


@contextlib.contextmanager
def bare_probes(pid):
    with contextlib.closing(Inspector()) as inspector, contextlib.closing(LiveProcess(pid)) as process:
        c10 = inspector.image(process).c10
        program = syscall.load_program("floor", syscall.UPROBE_PROGRAM, syscall.UPROBE_MULTI, syscall.EMPTY_PROGRAM)
        offsets = [probe.offset for probe in c10.probes]
        link = syscall.link_uprobes(program, f"/proc/self/fd/{c10.elf.file.fileno()}", pid, offsets, offsets)
    try:
        yield
    finally:
        os.close(link)
        os.close(program)
