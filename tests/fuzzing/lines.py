"""Code objects and their line tables. An input is a version, and memory that begins with a code object."""

import contextlib
import struct

from symbolizer.cpython.code import read_code
from symbolizer.cpython.layout import known_layouts
from symbolizer.memory import Unreadable

_LAYOUTS = list(known_layouts().values())
_NAME, _TABLE = 256, 352


def _memory(layout):
    memory = bytearray(_TABLE + layout["PyBytesObject.ob_sval"])
    kind, table = layout["mask(PyASCIIObject.state.kind)"], check.__code__.co_linetable
    state = kind & -kind | layout["mask(PyASCIIObject.state.compact)"] | layout["mask(PyASCIIObject.state.ascii)"]
    words = {
        layout["PyCodeObject.co_name"]: _NAME,
        layout["PyCodeObject.co_filename"]: _NAME,
        layout["PyCodeObject.co_linetable"]: _TABLE,
        _NAME + layout["PyASCIIObject.length"]: 4,
        _NAME + layout["PyASCIIObject.state"]: state,
        _TABLE + layout["PyVarObject.ob_size"]: len(table),
    }
    for address, value in words.items():
        struct.pack_into("<Q", memory, address, value)
    return bytes(memory) + table


def seeds():
    return [bytes([number]) + _memory(layout) for number, layout in enumerate(_LAYOUTS)]


def check(data):
    def read(address, size):
        if address + size >= len(data):
            raise Unreadable
        return data[1 + address : 1 + address + size]

    with contextlib.suppress(Unreadable):
        code = read_code(read, _LAYOUTS[sum(data[:1]) % len(_LAYOUTS)], 0)
        for offset in (-2, 0, 2, 30, 200, 1 << 30, 1 << 40):
            # A trace cannot store a line number of more than 64 bits.
            assert abs(code.line(code.bytecode + offset) or 0) < 1 << 63
