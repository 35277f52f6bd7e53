"""This source is the example of docs/how-it-works.md. It traces the library of tests/targets/arena.c."""

import enum
from collections.abc import Iterator
from pathlib import Path

from probes.assembly import Bpf
from probes.events import EventType
from tracer.capture.options import Options
from tracer.capture.processes.traced import ProbeSet, Traced
from tracer.capture.sources.base import EventBatch, Source
from tracer.capture.sources.blocks import Blocks
from tracer.capture.sources.stacks import StackProbes
from tracer.model.codes import Domain
from tracer.target.probing.entries import entry_probe

ArenaHook = enum.IntEnum("ArenaHook", "TOOK GAVE SLEEPS WOKE")
WAIT_EVENT = EventType("wait", enum.IntEnum("WaitEvent", "ENDED"), "start_ns:i8")
# A source in the product has its C file in probes/bpf/sources, and gives only its name.
_C_FILE = str(Path(__file__).with_suffix(".c"))


class Arena(Source):
    bpf = Bpf((_C_FILE,), uprobes=("on_arena",), events=(WAIT_EVENT,), losses=("waits",), enums=(ArenaHook,))
    libraries = (r"libarena\.so",)
    requires = (StackProbes, Blocks)
    domains = (Domain.MALLOC,)

    @staticmethod
    def is_wanted(options: Options) -> bool:
        return options.memory

    def probes(self, process: Traced, library: str) -> Iterator[ProbeSet]:
        elf = process.image.libraries[library].elf
        symbols = [
            (symbol, hook) for hook in ArenaHook for symbol in elf.find_symbols(f"arena_{hook.name.lower()}".encode())
        ]
        found = [entry_probe(elf, symbol.address, hook, arguments=2) for symbol, hook in symbols]
        yield ProbeSet("on_arena", elf, [probe for probe in found if probe])

    def consume(self, batch: EventBatch) -> None:
        waits = batch.events[WAIT_EVENT]
        batch.chunk.add("spans", waits, end_ns=waits["time"], kind=self.capture.stacks.catalog.name("arena wait"))
