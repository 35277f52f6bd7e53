"""Reads a process's memory as it is at this moment, for code that is written to read a copy."""

import numpy as np

from symbolizer.memory import Unreadable
from tracer.failures import survived
from tracer.model.tables import Integers
from tracer.target.process.memory_copy import MemoryCopy
from tracer.target.process.pages import Pages
from tracer.target.process.residency import PAGE

_WORTH_COPYING = 256


class LiveMemory(MemoryCopy):
    def __init__(self, pages: Pages) -> None:
        super().__init__(pages)
        # Asking the page map takes ten times as long as reading a word.
        self._resident: set[int] = set()

    def _is_resident(self, page: int) -> bool:
        if page not in self._resident and any(self.pages.residency.spans(page * PAGE, (page + 1) * PAGE)):
            self._resident.add(page)
        return page in self._resident

    def read(self, address: int, size: int) -> bytes:
        if not 0xFFFF < address < 1 << 56:
            return bytes(size)
        if size <= PAGE and self._is_resident(address // PAGE) and self._is_resident((address + size - 1) // PAGE):
            with survived("read resident memory", Unreadable):
                return self.pages.process.read(address, size)
        return self.pages.read(address, size)

    def word(self, address: int) -> int:
        return int.from_bytes(self.read(address & ~7, 8), "little", signed=True)

    def words(self, addresses: Integers) -> Integers:
        if len(addresses) > _WORTH_COPYING:
            return MemoryCopy(self.pages).words(addresses)
        return np.fromiter(map(self.word, addresses.tolist()), np.int64, len(addresses))
