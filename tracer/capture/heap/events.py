"""Declares the events that the probes of the heap send."""

import enum

from probes.events import EventType


class HeapEvent(enum.IntEnum):
    MALLOC = 1
    FREE = 2
    MAP = 3
    UNMAP = 4
    REMAP = 5
    RESIZE = 6  # A container's length was written. `size` is the new one.


HEAP_EVENT = EventType("heap", HeapEvent, "address:u8 size:i8 old_address:u8 window/flags/old_pages:u4")
