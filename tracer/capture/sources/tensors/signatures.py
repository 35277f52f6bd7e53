"""Decodes the shapes and dtypes of ops' inputs, each distinct set once."""

import math

import numpy as np

from probes import layouts
from tracer.capture.stacks.catalog import Catalog
from tracer.model.definitions import Input, Signature
from tracer.target.pytorch.layout import DTYPES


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
