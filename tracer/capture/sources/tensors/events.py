"""Describes and decodes what the programs in tensors.c and inputs.c send."""

import enum
import math

import numpy as np

from probes import layouts
from probes.events import EventType
from tracer.capture.stacks.catalog import Catalog
from tracer.model.definitions import Input, Signature
from tracer.target.pytorch.layout import DTYPES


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


def _input(argument: int, dtype: int, dimensions: int, elements: int, sizes: list[int]) -> Input:
    shape = tuple(sizes[:dimensions])
    # The sizes of a symbolic or nested tensor are kept elsewhere, and these then do not add up.
    is_sound = dtype != layouts.NO_TENSOR and len(shape) == dimensions and math.prod(shape) == elements < 1 << 63
    return Input(argument, shape if is_sound else None, DTYPES[dtype][0] if dtype < len(DTYPES) else None)


def learn_signature(catalog: Catalog, record: bytes) -> None:
    _, count, arguments, cut, key, list_bits = np.frombuffer(record, layouts.SIGNATURE_RECORD, 1)[0].item()
    shapes = np.frombuffer(record, layouts.SHAPE, count, layouts.SIGNATURE_RECORD.itemsize)
    inputs = tuple(map(_input, *(shapes[name].tolist() for name in layouts.SHAPE.names or ())))
    lists = tuple(at for at in range(arguments) if list_bits >> at & 1)
    catalog.keys[key] = catalog.signature(Signature(arguments, lists, inputs, bool(cut)))
