"""Marks the start of each backward pass, with one probe that is hit about once in a step."""

import enum
import functools
from collections.abc import Iterator

from probes.assembly import Bpf
from probes.events import EventType
from symbolizer.elf import BadElf, ElfFile
from tracer.capture.options import Options
from tracer.capture.processes.traced import Pace, ProbeSet, Traced
from tracer.capture.sources.base import Capture, EventBatch, Source
from tracer.failures import survived
from tracer.target.image import LIBTORCH
from tracer.target.probing.entries import Probe, first_probe

_ENGINE = rb"_ZN5torch8autograd6Engine7executeE\w+"


class BackwardEvent(enum.IntEnum):
    BEGIN = 1


BACKWARD_EVENT = EventType("backward", BackwardEvent, "caller:u4 depth:u2")


def _find_probes(libtorch: ElfFile) -> list[Probe]:
    with survived("probe autograd's engine", BadElf):
        return first_probe(libtorch, _ENGINE, BackwardEvent.BEGIN)
    return []


class BackwardPasses(Source):
    bpf = Bpf(("backward.c",), uprobes=("on_backward",), events=(BACKWARD_EVENT,), losses=("steps",))
    libraries = (LIBTORCH,)

    def __init__(self, capture: Capture) -> None:
        super().__init__(capture)
        self._search = functools.cache(_find_probes)

    @staticmethod
    def is_wanted(options: Options) -> bool:
        return options.wall or options.steps

    def probes(self, process: Traced, library: str) -> Iterator[ProbeSet]:
        elf = process.image.libraries[library].elf
        if probes := self._search(elf):
            yield ProbeSet("on_backward", elf, probes, Pace.VARIABLE)
        else:
            self.capture.warn("this build of PyTorch has no probe site for backward(), so steps are not marked")

    def consume(self, batch: EventBatch) -> None:
        events = batch.events[BACKWARD_EVENT]
        batch.chunk.add("backward_passes", events, time_ns=events["time"])
