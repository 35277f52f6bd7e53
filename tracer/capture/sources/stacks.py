"""Provides the programs and probes that any source needs if it takes stacks."""

import enum
import functools
from collections.abc import Iterator

import numpy as np

from probes.assembly import Bpf
from symbolizer.elf import BadElf
from tracer.capture.processes.traced import Pace, ProbeSet, Traced
from tracer.capture.sources.base import Capture, Source
from tracer.capture.stacks.catalog import Catalog
from tracer.failures import survived
from tracer.model.tables import Table
from tracer.target.image import C10
from tracer.target.probing.entries import loader_probes

_LOADER = r"ld-(linux|2\.)"


class Holding(enum.IntEnum):
    NOTHING = 0
    GIL = 1
    COLLECTOR = 2


class SampleStages(Source):
    bpf = Bpf(("sample_stages.c",), clock_programs=("sample_unwind", "sample_codes"), enums=(Holding,))

    def prepare(self, process: Traced) -> None:
        if (python := process.image.python) and python.gil:
            process.settings["gc_collecting"] = python.gc_collecting
            process.settings["gil_locked"] = python.gil + python.layout["_gil_runtime_state.locked"]
            process.settings["gil_holder"] = python.gil + python.layout["_gil_runtime_state.last_holder"]


def charge_the_collector(samples: Table, catalog: Catalog) -> None:
    """Gives the samples that fell in Python's cyclic collector a frame for it, so that no line is blamed."""
    for at in np.flatnonzero(samples["holding"] == Holding.COLLECTOR).tolist():
        samples["stack"][at] = catalog.in_collector(int(samples["stack"][at]))


class StackProbes(Source):
    bpf = Bpf(uprobes=("uprobe_unwind", "uprobe_codes", "uprobe_raw_key", "on_code_free", "on_loader"))
    # A process that has Python has it by the time that it loads PyTorch.
    libraries = (C10, _LOADER)

    def __init__(self, capture: Capture) -> None:
        super().__init__(capture)
        self._search = functools.cache(lambda elf: (elf.find_symbols(b"_r_debug"), loader_probes(elf)))

    def probes(self, process: Traced, library: str) -> Iterator[ProbeSet]:
        if library == C10 and process.image.code_free:
            elf, probe = process.image.code_free
            yield ProbeSet("on_code_free", elf, [probe], Pace.VARIABLE)
        elif library == _LOADER and self.capture.options.native and self.capture.programs.has_multi_links:
            loader = process.image.libraries[library]
            with survived("probe the loader", BadElf):
                state, probes = self._search(loader.elf)
                if state and probes:
                    process.settings["loader_state"] = loader.bias + state[0].address
                    yield ProbeSet("on_loader", loader.elf, probes)
