"""Provides the programs and probes that any source needs if it takes stacks at its probe sites."""

import functools
from collections.abc import Iterator

from probes.assembly import Bpf
from symbolizer.elf import BadElf
from tracer.capture.processes.traced import Pace, ProbeSet, Traced
from tracer.capture.sources.base import Capture, Source
from tracer.failures import survived
from tracer.target.image import C10
from tracer.target.probing.entries import loader_probes

_LOADER = r"ld-(linux|2\.)"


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
