"""Probes PyTorch's allocators, and the buffers that its tensors wrap."""

import enum
import functools
from collections.abc import Iterator, Mapping

import numpy as np

from probes.assembly import Bpf
from probes.events import EventType
from probes.layouts import Hook
from symbolizer.elf import BadElf
from tracer.capture.options import Options
from tracer.capture.processes.traced import Pace, ProbeSet, Traced
from tracer.capture.sources.base import Capture, EventBatch, Source
from tracer.capture.sources.blocks import Blocks, add_refusals
from tracer.capture.sources.stacks import StackProbes
from tracer.model.devices import CPU, type_of
from tracer.model.schema import NOT_KNOWN
from tracer.target.image import C10, LIBTORCH, LoadedLibrary, cannot_probe
from tracer.target.probing.entries import allocator_probes
from tracer.target.probing.wraps import NO_WRAP_SITES, wrap_probes

_FAILURES = (Hook.CPU_OUT_OF_MEMORY, Hook.DEVICE_OUT_OF_MEMORY)
_OF_DEVICES = (Hook.DEVICE_REPORT, Hook.DEVICE_OUT_OF_MEMORY)
_MOST_BYTES = 1 << 56


class Refusal(enum.IntEnum):
    ON_DEVICE = 1


REFUSAL_EVENT = EventType("refusal", Refusal, "size:i8 allocated:i8 reserved:i8 free_kib:u4 device:u2 knows_free:u1")


class Allocator(Source):
    bpf = Bpf(("wrapping.c", "allocator.c"), uprobes=("on_allocator",), events=(REFUSAL_EVENT,))
    libraries = (C10, LIBTORCH)
    requires = (StackProbes, Blocks)

    def __init__(self, capture: Capture) -> None:
        super().__init__(capture)
        self._allocator_probes, self._wrap_probes = functools.cache(allocator_probes), functools.cache(wrap_probes)

    @staticmethod
    def is_wanted(options: Options) -> bool:
        return options.memory

    def probes(self, process: Traced, library: str) -> Iterator[ProbeSet]:
        if library == C10:
            yield from self._of_allocators(process)
        elif self.capture.options.records(CPU):
            yield from self._of_wraps(process.image.libraries)

    def prepare(self, process: Traced) -> None:
        if device := self.capture.options.device:
            process.settings["only_device"] = type_of(device) + 1

    def _of_allocators(self, process: Traced) -> Iterator[ProbeSet]:
        c10, start, bias = process.image.libraries[C10]
        try:
            probes, warnings = self._allocator_probes(c10)
        except BadElf as error:
            raise cannot_probe(c10.path, process.live.pid, error) from None
        for warning in warnings:
            self.capture.warn(warning)
        if not self.capture.options.records(CPU):
            probes = [each for each in probes if each.hook in _OF_DEVICES]
        process.settings["c10_start"] = start
        process.settings["c10_end"] = bias + max(load.address + load.memory_size for load in c10.loads)
        process.is_single_stepped = not all(probe.emulated for probe in probes)
        yield ProbeSet("on_allocator", c10, [each for each in probes if each.hook not in _FAILURES], Pace.FREQUENT)
        yield ProbeSet("on_allocator", c10, [each for each in probes if each.hook in _FAILURES])

    def _of_wraps(self, libraries: Mapping[str, LoadedLibrary]) -> Iterator[ProbeSet]:
        if not (found := self._wrap_probes(libraries[LIBTORCH].elf, libraries[C10].elf)):
            self.capture.warn(NO_WRAP_SITES)
        for elf, probes in found.items():
            yield ProbeSet("on_allocator", elf, probes, Pace.FREQUENT)

    def consume(self, batch: EventBatch) -> None:
        events = batch.events[REFUSAL_EVENT]
        totals = {name: np.clip(events[name], NOT_KNOWN, _MOST_BYTES) for name in ("allocated", "reserved")}
        free = np.where(events["knows_free"], events["free_kib"].astype(np.int64) << 10, NOT_KNOWN)
        add_refusals(batch.chunk, events, free=free, **totals)
