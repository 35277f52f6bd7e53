"""Reads strings and bytes."""

from symbolizer.cpython.layout import Layout
from symbolizer.memory import Read, Unreadable, word

_ENCODINGS = {1: "latin-1", 2: "utf-16-le", 4: "utf-32-le"}


def read_string(read: Read, layout: Layout, address: int, limit: int = 1024) -> str:
    """Reads at most `limit` characters of a string."""
    state = word(read, address + layout["PyASCIIObject.state"], 4)
    length = word(read, address + layout["PyASCIIObject.length"])
    mask = layout["mask(PyASCIIObject.state.kind)"]
    width = (state & mask) // (mask & -mask)
    if width not in _ENCODINGS or length >> 40:
        raise Unreadable(f"{address:#x} is not a string")
    if not state & layout["mask(PyASCIIObject.state.compact)"]:
        data = word(read, address + layout["sizeof(PyCompactUnicodeObject)"])
    elif state & layout["mask(PyASCIIObject.state.ascii)"]:
        data = address + layout["sizeof(PyASCIIObject)"]
    else:
        data = address + layout["sizeof(PyCompactUnicodeObject)"]
    try:
        return read(data, min(length, limit) * width).decode(_ENCODINGS[width], "surrogatepass")
    except UnicodeDecodeError:
        raise Unreadable(f"{address:#x} is not a string") from None


def read_bytes(read: Read, layout: Layout, address: int, limit: int) -> bytes:
    length = word(read, address + layout["PyVarObject.ob_size"])
    return read(address + layout["PyBytesObject.ob_sval"], min(length, limit))
