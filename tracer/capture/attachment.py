"""The probes in one process."""

import os
import secrets
import struct
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from probes import layouts
from tracer.capture import kernel
from tracer.capture.op_chains import OpChains
from tracer.capture.options import Options
from tracer.capture.programs import Programs
from tracer.capture.python_stacks import describe_walk
from tracer.target.image import Image, ProbedFile, TensorProbes
from tracer.target.op_sites import NODE, OpProbe
from tracer.target.sites import Probe

# Closing a link waits for the kernel's readers, which would hold up the draining of the rings.
_closers = ThreadPoolExecutor(16, "detach")


def close_links(links: list[int]) -> None:
    while links:
        _closers.submit(os.close, links.pop())


class Attachment:
    """Links are silent until `enable`, so that the probes of a process go live at one instant."""

    def __init__(
        self, programs: Programs, chains: OpChains, options: Options, number: int, pid: int, image: Image
    ) -> None:
        self._options = options
        self._programs = programs
        self._chains = chains
        self._pid = pid
        self._links: list[int] = []
        self.number = number
        self.image = image
        self.has_ops = False
        self.tensors: TensorProbes | None = None
        self.hears_loader = False

    def _op_number(self, probe: Probe) -> int:
        return self._chains.number(
            probe.op, probe.plan if self._options.tensors and isinstance(probe, OpProbe) else None
        )

    def _link(self, program: str, file: ProbedFile) -> None:
        if not file.probes:
            return
        probes = [probe for probe in file.probes if self._options.tensors or probe.op != NODE]
        cookies = [layouts.cookie(self.number, p.site, p.pushed, p.register or self._op_number(p)) for p in probes]
        path = f"/proc/self/fd/{file.elf.file.fileno()}"
        offsets = [probe.offset for probe in probes]
        self._links.append(kernel.link_uprobes(self._programs.uprobe(program), path, self._pid, offsets, cookies))

    def link_allocator(self) -> None:
        if not self._options.memory:
            return
        self._link("on_allocator", self.image.c10)
        for file in self.image.wrapping:
            self._link("on_allocator", file)
        if self.image.loader and self._options.native:
            self._link("on_loader", self.image.loader)
            self.hears_loader = True
        if self.image.code_free:
            self._link("on_code_free", self.image.code_free)

    def link_ops(self, files: list[ProbedFile]) -> None:
        for file in files:
            self._link("on_op", file)
        self.has_ops = any(file.probes for file in files)

    def link_tensors(self, tensors: TensorProbes) -> None:
        self._link("on_tensor", tensors.file)
        self.tensors = tensors

    def enable(self) -> None:
        """Calling it again makes the kernel forget the process's stacks and rules."""
        settings = np.zeros(1, layouts.PROCESS)
        settings["epoch"] = settings["loads"] = time.monotonic_ns()
        settings["rule_salt"] = secrets.randbits(64)
        settings["unwinds"] = self._options.native
        settings["loader_state"] = self.image.loader_state if self.hears_loader else 0
        settings["c10_start"], settings["c10_end"] = self.image.c10_span
        settings["ops_live"] = self.has_ops
        for name in ("sizes_word", "leaf_vtable", "accumulator_vtable") if self.tensors else ():
            settings[name] = getattr(self.tensors, name)
        if self.image.python:
            describe_walk(self.image.python, settings[0]["python"])
        self._programs.processes.set(struct.pack("I", self.number), settings.tobytes())

    def disable(self) -> None:
        self._programs.processes.delete(struct.pack("I", self.number))

    def unlink(self) -> None:
        close_links(self._links)
