"""The shapes and dtypes of ops' inputs, each distinct set once."""

import math

import numpy as np

from probes import layouts
from tracer.model.definitions import Input, Signature
from tracer.target.pytorch.layout import DTYPES


def _input(argument: int, dtype: int, dimensions: int, elements: int, sizes: list[int]) -> Input:
    shape = tuple(sizes[:dimensions])
    # The sizes of a symbolic or nested tensor are kept elsewhere, and these then do not add up.
    is_sound = dtype != layouts.NO_TENSOR and len(shape) == dimensions and math.prod(shape) == elements < 1 << 63
    return Input(argument, shape if is_sound else None, DTYPES[dtype][0] if dtype < len(DTYPES) else None)


def read_signature(record: bytes) -> tuple[int, Signature]:
    """With its key."""
    _, count, arguments, cut, key, lists = np.frombuffer(record, layouts.SIGNATURE, 1)[0].item()
    shapes = np.frombuffer(record, layouts.SHAPE, count, layouts.SIGNATURE.itemsize)
    inputs = tuple(map(_input, *(shapes[name].tolist() for name in layouts.SHAPE.names or ())))
    return key, Signature(arguments, tuple(at for at in range(arguments) if lists >> at & 1), inputs, bool(cut))
