"""Reads the items of dicts and the attributes of instances, for the few objects that are read by name."""

from collections.abc import Sequence

import numpy as np

from tracer.model.tables import Integers
from tracer.target.objects.references import MANAGED_DICT, DictTables, References
from tracer.target.objects.types import Form, Types

_MAX_ITEMS = 1 << 20

Items = list[tuple[int, int]]


def _entries(types: Types, tables: DictTables, starts: Integers, strides: Integers) -> list[Items]:
    word = types.memory.word
    return [
        [
            (word(keys + key_stride * at), value)
            for at in range(min(count, _MAX_ITEMS))
            if (value := word(values + stride * at))
        ]
        for keys, count, key_stride, values, stride in np.stack([*tables, starts, strides], 1).tolist()
    ]


def items_of(types: Types, dicts: Sequence[int]) -> list[Items]:
    """Returns the addresses of each one's keys and values. What is no dict has none."""
    sound = [each if (kind := types.of(each)) and kind.form is Form.DICT else 0 for each in dicts]
    return _entries(types, *References(types).dict_values(np.array(sound, np.int64)))


def by_name(types: Types, items: Items) -> dict[str, int]:
    return {name: value for key, value in items if (name := types.string(key, 200)) is not None}


def attributes_of(types: Types, address: int) -> dict[str, int]:
    if (kind := types.of(address)) is None:
        return {}
    offset = types.field(kind.address, "PyTypeObject.tp_dictoffset")
    if kind.flags & types.layout.get("Py_TPFLAGS_MANAGED_DICT", 0):
        facts = (np.array([each]) for each in (address, kind.address, kind.flags, kind.basic_size))
        (tables, starts), offset = References(types).inline_values(*facts), MANAGED_DICT
        if starts[0]:
            return by_name(types, _entries(types, tables, starts, np.array([8]))[0])
    return by_name(types, items_of(types, [types.memory.word(address + offset)])[0])
