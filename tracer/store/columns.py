"""Tables as columns that compress well: differences in place of times, and bytes grouped by position."""

import json
import struct
from collections.abc import Mapping

import numpy as np

from tracer.model.tables import LAYOUTS, OPEN, Table
from tracer.store.blocks import MAX_RAW_BYTES, Damaged

_LENGTH = struct.Struct("<I")
_STEPS = "steps"
_DEFAULTS = {"weight": 1}  # For any other column it is 0.
# A column is stored as the steps between its rows, or as its distance from an earlier column.
_CODINGS = {
    ("allocations", "id"): _STEPS,
    ("allocations", "alloc_ns"): _STEPS,
    ("allocations", "end_ns"): "alloc_ns",
    ("endings", "id"): _STEPS,
    ("tensors", "id"): _STEPS,
    ("tensors", "alloc_ns"): _STEPS,
    ("tensors", "end_ns"): "alloc_ns",
    ("marks", "id"): _STEPS,
    ("ops", "end_ns"): _STEPS,
    ("ops", "start_ns"): "end_ns",
    ("older_frees", "time_ns"): _STEPS,
    ("samples", "time_ns"): _STEPS,
}


def encode(tables: Mapping[str, Table]) -> bytes:
    """A column that has only its default is left out."""
    index, parts = [], []
    for name, table in tables.items():
        columns = []
        for column in table.dtype.names or ():
            values, coding = table[column], _CODINGS.get((name, column))
            if (values == _DEFAULTS.get(column, 0)).all():
                continue
            if coding == _STEPS:
                values = np.diff(values, prepend=0)
            elif coding:
                values = np.where(values == OPEN, OPEN, values - table[coding])
            columns.append([column, values.itemsize, coding])
            parts.append(np.ascontiguousarray(values).view(np.uint8).reshape(len(table), -1).T.tobytes())
        if len(table):
            index.append([name, len(table), columns])
    text = json.dumps(index, separators=(",", ":")).encode()
    return b"".join([_LENGTH.pack(len(text)), text, *parts])


def decode(raw: bytes, wanted: frozenset[str] | None = None) -> dict[str, Table]:
    """Tables and columns that this version does not know are skipped."""
    try:
        at = _LENGTH.size + _LENGTH.unpack_from(raw)[0]
        tables = {}
        for name, rows, columns in json.loads(raw[_LENGTH.size : at]):
            if not 0 < rows <= min(len(raw), MAX_RAW_BYTES // 32):
                raise ValueError("impossible number of rows")
            table = None
            if name in LAYOUTS and (wanted is None or name in wanted):
                table = tables[name] = np.zeros(rows, LAYOUTS[name])
                for column in _DEFAULTS.keys() & set(table.dtype.names or ()):
                    table[column] = _DEFAULTS[column]
            for column, width, coding in columns:
                planes = np.frombuffer(raw, np.uint8, rows * width, at).reshape(width, rows)
                at += rows * width
                if table is None or column not in (table.dtype.names or ()):
                    continue
                values = np.stack(list(planes[:8]), axis=1).view(table.dtype[column]).reshape(rows)
                if coding == _STEPS:
                    values = np.cumsum(values)
                elif coding:
                    values = np.where(values == OPEN, OPEN, values + table[coding])
                table[column] = values
        return tables
    except (ValueError, TypeError, IndexError, OverflowError, RecursionError, struct.error) as error:
        raise Damaged(f"a table is malformed ({error})") from None
