"""Keeps track of one program in one process, and the probes that are linked into it."""

import enum
import secrets
import struct
import time
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass

import numpy as np

from probes import layouts
from symbolizer.elf import ElfFile
from tracer.capture.bpf.programs import Programs
from tracer.capture.bpf.syscall import close_links
from tracer.model.definitions import Process
from tracer.target.image import Image
from tracer.target.probing.entries import Probe
from tracer.target.process.live import LiveProcess
from tracer.target.pytorch.cuda.state import Backend


class Pace(enum.Enum):
    """Says how often probes are hit, which tells a budget whether to take them out between windows."""

    RARE = enum.auto()  # They stay.
    VARIABLE = enum.auto()  # They stay unless they prove costly.
    FREQUENT = enum.auto()


@dataclass(frozen=True, eq=False)
class ProbeSet:
    """Lists probe sites in one file, and the program that runs at them."""

    program: str
    elf: ElfFile
    probes: Sequence[Probe]
    pace: Pace = Pace.RARE
    arguments: Sequence[int] | None = None  # One for each probe, in place of its own.


class Traced:
    """Links are silent until `enable`, so that the probes of a process go live at one instant."""

    def __init__(self, programs: Programs, number: int, live: LiveProcess, image: Image, record: Process) -> None:
        self._programs = programs
        self._links: dict[ProbeSet, list[int]] = {}
        self._paused: set[Pace] = set()
        self.number, self.live, self.image, self.record = number, live, image, record
        self.settings = np.zeros(1, layouts.PROCESS)[0]  # What the programs know of it. Sources fill this in.
        self.enabled_ns = 0  # When `enable` was last called; 0 while the probes are silent.
        self.forked_from: int | None = None
        self.awaits_census = False
        self.wants_heap = False
        self.has_gpu_events = False
        self.gpu_backend: Backend | None = None  # Once it has been read.
        # These three are for the budget.
        self.is_single_stepped = False
        self.reading_cost_ns = 0  # What reading its memory has cost it.
        self.windows_opened = 0

    def link(self, each: ProbeSet) -> None:
        self._links[each] = []
        if each.probes and each.pace not in self._paused:
            self._links[each] = self.new_links(each)

    def new_links(self, each: ProbeSet) -> list[int]:
        """Links probes for a caller that closes them itself."""
        arguments = each.arguments or [probe.argument for probe in each.probes]
        pairs = zip(each.probes, arguments, strict=True)
        cookies = [layouts.cookie(self.number, probe.hook, probe.pushed, argument) for probe, argument in pairs]
        return self._programs.link(each.program, each.elf, self.live.pid, [p.offset for p in each.probes], cookies)

    def pause(self, *paces: Pace) -> list[Future[int]]:
        """Takes probes out of the process. Each future gives the processor time that this took."""
        self._paused.update(paces)
        closing = []
        for each, links in self._links.items():
            if each.pace in paces:
                closing += close_links(links)
                links.clear()
        return closing

    def is_paused(self, pace: Pace) -> bool:
        return pace in self._paused

    def resume(self) -> None:
        self._paused.clear()
        for each in [each for each, links in self._links.items() if not links]:
            self.link(each)

    def clean_child(self, pid: int) -> None:
        """Removes the breakpoints that a fork has copied. Closing any link removes those that no other wants."""
        # The kernel itself removes a perf event's breakpoint at its first hit in another process.
        if self._programs.has_multi_links:
            for each in self._links:
                if offsets := [probe.offset for probe in each.probes]:
                    close_links(self._programs.link("empty", each.elf, pid, offsets, offsets))

    def enable(self) -> None:
        """Gives the kernel the settings. Calling it again makes the kernel forget the process's stacks and rules."""
        self.settings["epoch"] = self.settings["loads"] = self.enabled_ns = time.monotonic_ns()
        self.settings["rule_salt"] = secrets.randbits(64)
        self._programs.maps["processes"].set(struct.pack("I", self.number), self.settings.tobytes())

    def disable(self) -> None:
        self.enabled_ns = 0
        self._programs.maps["processes"].delete(struct.pack("I", self.number))
