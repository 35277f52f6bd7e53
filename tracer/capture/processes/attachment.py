"""The probes in one process."""

import dataclasses
import os
import secrets
import struct
import time
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np

from probes import layouts
from probes.layouts import Site
from tracer.capture.bpf.programs import Programs
from tracer.capture.options import Options
from tracer.capture.stacks.op_chains import OpChains
from tracer.capture.stacks.python import describe_walk
from tracer.target.image import Image, ProbedFile, TensorProbes
from tracer.target.probing.entries import Probe
from tracer.target.probing.ops import NODE, OpProbe

FEW_SITES = "perf-event uprobes stand in for uprobe_multi, so ops have no end times, nesting or shapes"
_FAILURES = (Site.CPU_OUT_OF_MEMORY, Site.DEVICE_OUT_OF_MEMORY)

# Closing a link waits for the kernel's readers, which would hold up the draining of the rings.
_closers = ThreadPoolExecutor(16, "detach")


def _close(link: int) -> int:
    began = time.thread_time_ns()
    os.close(link)
    return time.thread_time_ns() - began


def close_links(links: list[int]) -> list[Future[int]]:
    """Each future has the processor time that it took."""
    closing = [_closers.submit(_close, link) for link in links]
    links.clear()
    return closing


def _only(file: ProbedFile, failures: bool) -> ProbedFile:
    return dataclasses.replace(file, probes=[probe for probe in file.probes if (probe.site in _FAILURES) == failures])


class Attachment:
    """Links are silent until `enable`, so that the probes of a process go live at one instant."""

    def __init__(
        self, programs: Programs, chains: OpChains, options: Options, number: int, pid: int, image: Image
    ) -> None:
        self._options = options
        self._programs = programs
        self._chains = chains
        self.pid = pid
        # A budget removes the first between windows, and the second only if it proves dear. The rest stay.
        self._frequent: list[int] = []
        self._code_free: list[int] = []
        self._standing: list[int] = []
        self._linked: dict[tuple[int, int], ProbedFile] = {}
        self._marks_ops = False
        self._tensors: TensorProbes | None = None
        self.number = number
        self.image = image
        self.has_ops = False
        self.hears_loader = False

    def _op_number(self, probe: Probe, file: ProbedFile) -> int:
        if probe.site is Site.OP_MARK:
            return self._chains.mark(file)
        return self._chains.number(
            probe.op, probe.plan if self._options.tensors and isinstance(probe, OpProbe) else None
        )

    def _link(self, program: str, file: ProbedFile | None) -> list[int]:
        probes = [probe for probe in file.probes if self._options.tensors or probe.op != NODE] if file else []
        if not file or not probes:
            return []
        cookies = [
            layouts.cookie(self.number, p.site, p.pushed, p.register or self._op_number(p, file)) for p in probes
        ]
        offsets = [probe.offset for probe in probes]
        self._linked[id(file.elf), offsets[0]] = file
        return self._programs.link(self._programs.uprobe(program), file.elf, self.pid, offsets, cookies)

    def link_allocator(self) -> None:
        if not self._options.memory:
            return
        self.link_frequent()
        self._standing += self._link("on_allocator", _only(self.image.c10, failures=True))
        if self.image.loader and self._options.native and self._programs.has_multi_links:
            self._standing += self._link("on_loader", self.image.loader)
            self.hears_loader = True

    def link_frequent(self) -> None:
        for file in (_only(self.image.c10, failures=False), *self.image.wrapping):
            self._frequent += self._link("on_allocator", file)
        self._code_free = self._code_free or self._link("on_code_free", self.image.code_free)

    def unlink_frequent(self, code_free_too: bool = False) -> list[Future[int]]:
        return close_links(self._frequent) + close_links(self._code_free if code_free_too else [])

    def link_ops(self, files: list[ProbedFile]) -> None:
        for file in files:
            self._standing += self._link("on_op", file)
        self.has_ops = any(file.probes for file in files)
        self._marks_ops = any(file.marked_ops for file in files)

    def link_tensors(self, tensors: TensorProbes) -> None:
        self._standing += self._link("on_tensor", tensors.file)
        self._tensors = tensors

    def clean_child(self, pid: int) -> None:
        """A fork copies the breakpoints. Closing any link removes those that no other link wants in a process."""
        # The kernel itself removes a perf event's breakpoint at its first hit in another process.
        if self._programs.has_multi_links:
            for file in self._linked.values():
                offsets = [probe.offset for probe in file.probes]
                close_links(self._programs.link(self._programs.empty_uprobe(), file.elf, pid, offsets, offsets))

    def enable(self) -> None:
        """Calling it again makes the kernel forget the process's stacks and rules."""
        settings = np.zeros(1, layouts.PROCESS)
        settings["epoch"] = settings["loads"] = time.monotonic_ns()
        settings["rule_salt"] = secrets.randbits(64)
        settings["unwinds"] = self._options.native
        settings["loader_state"] = self.image.loader_state if self.hears_loader else 0
        settings["c10_start"], settings["c10_end"] = self.image.c10_span
        settings["ops_live"], settings["marks_ops"] = self.has_ops and not self._marks_ops, self._marks_ops
        settings["sample_bytes"], settings["metered"] = self._options.sample_bytes, bool(self._options.budget)
        for name in ("sizes_word", "leaf_vtable", "accumulator_vtable") if self._tensors else ():
            settings[name] = getattr(self._tensors, name)
        if self.image.python:
            describe_walk(self.image.python, settings[0]["python"])
        self._programs.processes.set(struct.pack("I", self.number), settings.tobytes())

    def disable(self) -> None:
        self._programs.processes.delete(struct.pack("I", self.number))

    def unlink(self) -> list[Future[int]]:
        return self.unlink_frequent(code_free_too=True) + close_links(self._standing)
