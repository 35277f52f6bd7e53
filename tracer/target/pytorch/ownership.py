"""Counts the references among PyTorch's C++ objects, to tell what would be freed if some were dropped."""

import struct
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field

from tracer.target.process.memory_copy import MemoryCopy
from tracer.target.pytorch.autograd import MAX_NODES, Autograd
from tracer.target.pytorch.census import Inventory
from tracer.target.pytorch.layout import StorageObject, has_wrapper, wrapped_array
from tracer.target.pytorch.scan import MAX_OBJECTS


@dataclass(slots=True)
class Owner:
    """Describes a tensor, a storage or an autograd node by the references to it and from it."""

    count: int
    keeps_wrapper: bool  # It has one reference to its Python object for as long as anything else refers to it.
    is_shared_ptr: bool = False
    storage: StorageObject | None = None
    function: int = 0
    natives: list[int] = field(default_factory=list)
    hooks: list[int] = field(default_factory=list)  # Dicts that its Python object shows to the cyclic collector.
    python: list[int] = field(default_factory=list)  # Words that may be any other Python objects.


class Ownership:
    def __init__(self, memory: MemoryCopy, inventory: Inventory, autograd: Autograd) -> None:
        self._memory = memory
        self._layout = inventory.layout
        self._autograd = autograd
        self._owners: dict[int, Owner | None] = {}
        self._dropped: Counter[int] = Counter()

    def at(self, address: int) -> Owner | None:
        if address not in self._owners and len(self._owners) < MAX_OBJECTS + MAX_NODES:
            self._owners[address] = self._read(address)
        return self._owners.get(address)

    def _read(self, address: int) -> Owner | None:
        vtable, counts, control = struct.unpack("3Q", self._memory.read(address, 24))
        owner = Owner(counts & 0xFFFFFFFF, has_wrapper(counts))
        if vtable in self._layout.storage_vtables:
            owner.storage = storage = self._layout.read_storage(self._memory.read, address)
            owner.python += [wrapped_array(self._memory.read, storage)] if storage else []
        elif tensor := self._autograd.tensor_at(address):
            meta = self._autograd.meta(tensor)
            owner.natives += filter(None, (tensor.storage, meta.gradient, meta.base, meta.function))
            owner.function = meta.function
            if tensor.autograd:
                owner.hooks, owner.python = self._autograd.hooks_of(tensor)
        elif self._autograd.is_node(address):
            # Older nodes begin with a weak_ptr to themselves, whose control block has the count.
            if counts == address:
                owner = Owner(self._memory.number(control + 8, 4), False, is_shared_ptr=True)
            parts = self._autograd.parts_of(address)
            owner.natives += parts.following + parts.saved.tensors
            owner.hooks, owner.python = parts.hooks.python, parts.saved.python
        else:
            return None
        return owner

    def left(self, address: int) -> int:
        """Returns how many references to an object have not been dropped."""
        owner = self.at(address)
        return owner.count - self._dropped[address] if owner else 0

    def drop(self, addresses: list[int]) -> Iterator[tuple[int, Owner]]:
        """Drops a reference to each, and those of all that this frees. Yields an object whenever it loses one."""
        while addresses:
            address = addresses.pop()
            if (owner := self.at(address)) and self.left(address) > 0:
                self._dropped[address] += 1
                if not self.left(address):
                    addresses += owner.natives
                yield address, owner
