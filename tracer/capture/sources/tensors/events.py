"""Describes what the programs in tensors.c and inputs.c send."""

import enum

from probes.events import EventType


class TensorEvent(enum.IntEnum):
    CREATE = 0
    DESTROY = 1
    SEEN = 2  # Among the inputs of an op.
    GRADIENT = 3  # The tensor at `address` has a gradient, which views `data`.


class Seen(enum.IntFlag):
    """These are the `flags` of a SEEN event."""

    DIFFERENTIABLE = 1
    HAS_HISTORY = 2
    ACCUMULATED = 4  # Into a leaf's gradient.
    OUTERMOST = 8


# `address` is that of the TensorImpl, and `data` that of its storage's bytes. For `scope`, see current_scope in
# core/threads.c; a GRADIENT event has its owner's data there. `generation` counts the events lost so far.
TENSOR_EVENT = EventType("tensor", TensorEvent, "address:u8 data:u8 scope/owner_data:u8 generation:u4 flags:u1")
