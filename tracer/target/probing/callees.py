"""Tells which calls go to a function that is known by name: directly, through the PLT or through the GOT."""

import functools

import numpy as np

from symbolizer.elf import RELOCATION, BadElf, ElfFile
from tracer.failures import survived
from tracer.target.arch import host
from tracer.target.arch.instruction import Flow, Instruction


class Callees:
    def __init__(self, elf: ElfFile, pattern: bytes) -> None:
        self._elf = elf
        self._slots: set[int] = set()
        self._addresses: set[int] = set()
        self._is_stub = functools.cache(self._read_stub)
        if symbols := elf.symbol_table(".dynsym"):
            chosen = np.isin(symbols.all["name"], list(symbols.names_matching(pattern)))
            self._addresses = set(symbols.all["value"][chosen].tolist()) - {0}
            for section in filter(None, map(elf.section, (".rela.plt", ".rela.dyn"))):
                relocations = elf.table(section, RELOCATION)
                is_chosen = np.isin(relocations["symbol"], np.flatnonzero(chosen))
                self._slots.update(relocations["offset"][is_chosen].tolist())

    def _read_stub(self, address: int) -> bool:
        with survived("read a PLT stub", BadElf):
            return host.plt_slot(self._elf.read_at(address, 16), address) in self._slots
        return False

    def __contains__(self, call: Instruction) -> bool:
        if call.flow is not Flow.CALL or call.target is None:
            return call.slot in self._slots
        return call.target in self._addresses or self._is_stub(call.target)
