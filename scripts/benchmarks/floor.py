"""A program that does nothing, on the allocator's sites: the cost of the trap alone."""

import contextlib
import os

from tracer.capture.bpf import syscall
from tracer.target.image import C10, Inspector
from tracer.target.probing.entries import allocator_probes
from tracer.target.process.live import LiveProcess


@contextlib.contextmanager
def bare_probes(pid):
    with contextlib.closing(Inspector()) as inspector, contextlib.closing(LiveProcess(pid)) as process:
        c10 = inspector.image(process).libraries[C10].elf
        program = syscall.load_program("floor", syscall.UPROBE_PROGRAM, syscall.UPROBE_MULTI, syscall.EMPTY_PROGRAM)
        offsets = [probe.offset for probe in allocator_probes(c10)[0]]
        link = syscall.link_uprobes(program, f"/proc/self/fd/{c10.file.fileno()}", pid, offsets, offsets)
    try:
        yield
    finally:
        os.close(link)
        os.close(program)
