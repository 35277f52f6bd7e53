"""Events are records of one size. Each type of event gives its own names to the fields after the header."""

import enum
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

_HEADER = {"time": ("u8", 0), "stack": ("u8", 8), "process": ("u4", 40), "tid": ("u4", 44), "kind": ("u1", 55)}
_SLOTS = {16: 8, 24: 8, 32: 8, 48: 4, 52: 2, 54: 1}  # The sizes of the other fields, by their offsets.
_BYTES = 56
# In the ring, `kind` has the number of the event's type above these bits.
KIND_BITS = 4

Fields = dict[str, tuple[str, int]]


def _layout(fields: Fields) -> np.dtype[np.void]:
    formats, offsets = zip(*fields.values(), strict=True)
    return np.dtype({"names": list(fields), "formats": formats, "offsets": offsets, "itemsize": _BYTES})


class EventType:
    """Declares a type of event, for both C and Python.

    `fields` are "name:type" pairs: up to three of 8 bytes, and one each of 4, 2 and 1. "a/b" gives a field two names.
    In C, the field `size` of the type `block` is `event.block_size`, and its kind FREE is EVENT_BLOCK_FREE.
    """

    def __init__(self, name: str, kinds: type[enum.IntEnum], fields: str = "") -> None:
        self.name, self.kinds = name, kinds
        self.fields: Fields = {}
        free = dict(_SLOTS)
        for names, kind in (each.split(":") for each in fields.split()):
            offset = next((offset for offset, size in free.items() if size == np.dtype(kind).itemsize), None)
            if offset is None:
                raise ValueError(f"{name} events have no room for {names}")
            del free[offset]
            self.fields |= dict.fromkeys(names.split("/"), (kind, offset))
        if max(kinds) >> KIND_BITS:
            raise ValueError(f"{name} events have too many kinds")
        self.layout = _layout(_HEADER | self.fields)


_ANY_TYPE = _HEADER | {f"slot_{offset}": (f"u{size}", offset) for offset, size in _SLOTS.items()}
EVENT = _layout(_ANY_TYPE)


class BlockEvent(enum.IntEnum):
    ALLOCATE = 1
    FREE = 2
    LOST_FREE = 3  # Never in the ring: the collector makes it from the lost_frees map.
    OUT_OF_MEMORY = 4
    BORROW = 5  # A wrap with no deleter.


# pool: the block's provider in the low POOL_BITS, and its domain above them.
# other_address: the free of a wrapped buffer has this in place of a size. The buffer is here or at `address`,
#     depending on PyTorch's release.
# is_collected: a free has this in place of a signature. It tells whether Python's cyclic collector was running.
# share: for a shared block, this identifies the file behind it.
# scope: for any other block under --tensors, the low half of current_scope in core/threads.c.
# module: without --tensors, the `module_key` of the innermost module, or 0.
BLOCK_EVENT = EventType(
    "block",
    BlockEvent,
    "address:u8 size/other_address:i8 signature/is_collected:u8 share/scope/module:u4 device:u2 pool:u1",
)
POOL_BITS = 4


def c_type(kind: np.dtype[Any]) -> str:
    return f"{kind.kind.replace('i', 's')}{kind.itemsize * 8}"


def declare_events(types: Sequence[EventType]) -> Iterator[str]:
    """Declares `struct event` in C. Each of its fields is a union of all the names that it has."""
    members = defaultdict(list)
    for name, (kind, offset) in _ANY_TYPE.items():
        members[offset].append(f"{c_type(np.dtype(kind))} {name};")
    for number, each in enumerate(types):
        yield from (f"#define EVENT_{each.name.upper()}_{k.name} {number << KIND_BITS | k}" for k in each.kinds)
        for name, (kind, offset) in each.fields.items():
            members[offset].append(f"{c_type(np.dtype(kind))} {each.name}_{name};")
    yield f"#define POOL_BITS {POOL_BITS}\nstruct event {{"
    yield from (f"    union {{ {' '.join(members[offset])} }};" for offset in sorted(members))
    yield f'}};\n_Static_assert(sizeof(struct event) == {_BYTES}, "event");'
