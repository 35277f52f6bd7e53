"""The rows of a trace. Times are CLOCK_MONOTONIC nanoseconds."""

import enum
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

Table = NDArray[np.void]
Integers = NDArray[np.int64]
Mask = NDArray[np.bool_]

# The `end_ns` of a block that has not ended.
OPEN = np.iinfo(np.int64).max


class State(enum.IntEnum):
    LIVE = 0  # With an `end_ns`, it was live when its process ended.
    FREED = 1
    UNKNOWN = 2  # Its free may have been lost.


class Source(enum.IntEnum):
    """Where a block's bytes come from."""

    ALLOCATOR = 0
    SHARED = 1  # Shared memory, or a mapped file.
    WRAPPED = 2  # Someone else's buffer, as with from_numpy.


class Gauge(enum.IntEnum):
    """Readings of a process's memory, in bytes."""

    ANONYMOUS = 0
    FILE = 1
    SWAP = 2
    HEAP_FREE = 3
    PRIVATE = 4  # The only one of these five that a forked worker has.
    ALLOCATED = 5
    RESERVED = 6
    DRIVER = 7
    MAPPED = 8  # Its whole address space, with pages that were never touched.


DEVICE_GAUGES = (Gauge.ALLOCATED, Gauge.RESERVED, Gauge.DRIVER)


class Evidence(enum.IntFlag):
    """What has been seen of a block, from which its category follows."""

    VIEWED = enum.auto()  # By a tensor.
    TAKEN = enum.auto()  # As an op's input.
    TEMPORARY = enum.auto()  # It began and ended within one outermost op or one autograd node.
    DERIVED = enum.auto()  # From a tensor that requires a gradient.
    CONSUMED = enum.auto()  # By an op that also took a tensor that requires a gradient.
    PARAMETER = enum.auto()
    GRADIENT = enum.auto()
    OPTIMIZER_STATE = enum.auto()


class Stretch(enum.IntEnum):
    OPEN = 0
    CLOSING = 1  # The blocks that were live end with it, as unknown.
    RESTING = 2


class Outcome(enum.IntEnum):
    RETURNED = 0
    RAISED = 1
    UNKNOWN = 2  # Its end was not seen; `end_ns` is when that was noticed.


def _table(columns: str) -> np.dtype[np.void]:
    return np.dtype([(name, f"<{kind}") for name, kind in (c.split(":") for c in columns.split())], align=True)


# `process` indexes Definitions.processes and `stack` indexes Definitions.stacks. `share` identifies
# the file behind a shared block, or is 0. A `census` block was there before the recording.
# `signature` is that of its outermost op, and indexes Definitions.signatures.
# `weight` is the number of blocks that a sampled one stands for. Tensor objects have these columns too.
ALLOCATION = _table(
    "id:i8 alloc_ns:i8 end_ns:i8 address:u8 bytes:i8 stack:u4 signature:u4 process:u4 tid:u4"
    " share:u4 weight:f4 device:u2 source:u1 state:u1 census:u1"
)
ENDING = _table("id:i8 end_ns:i8 state:u1")
OP = _table("end_ns:i8 start_ns:i8 self_ns:i8 stack:u4 signature:u4 process:u4 tid:u4 outcome:u1")
# `bytes` is 0 where the allocator does not tell.
OLDER_FREE = _table("time_ns:i8 address:u8 bytes:i8 process:u4 tid:u4 device:u2")
OUT_OF_MEMORY = _table("time_ns:i8 bytes:i8 stack:u4 process:u4 tid:u4 device:u2")
SAMPLE = _table("time_ns:i8 stack:u4 process:u4 tid:u4")
GAUGE = _table("read_ns:i8 value:i8 process:u4 device:u2 gauge:u1")
# `id` and `owner` are blocks: a gradient's owner is its parameter. `name` indexes Definitions.names.
MARK = _table("id:i8 owner:i8 name:u4 evidence:u1")
# Two blocks that one tensor viewed in turn.
LINK = _table("block:i8 successor:i8")
# Under a budget, each stretch of a process's time. `cost_ns` is what tracing cost it. `work_ns` is the rest of its
# processor time, and `seen_ns` the part of that which the probes saw. `net_blocks` is allocations less frees.
WINDOW = _table("start_ns:i8 end_ns:i8 cost_ns:i8 work_ns:i8 seen_ns:i8 hits:i8 net_blocks:i8 process:u4 stretch:u1")
# A block that outlived its window, and whose address has been used since.
REUSE = _table("id:i8")

LAYOUTS = {
    "gauges": GAUGE,
    "samples": SAMPLE,
    "allocations": ALLOCATION,
    "endings": ENDING,
    "ops": OP,
    "tensors": ALLOCATION,
    "tensor_endings": ENDING,
    "marks": MARK,
    "links": LINK,
    "windows": WINDOW,
    "reuses": REUSE,
    "older_frees": OLDER_FREE,
    "out_of_memory": OUT_OF_MEMORY,
}


def empty(layout: np.dtype[np.void]) -> Table:
    return np.zeros(0, layout)


def join(tables: Sequence[Table], layout: np.dtype[np.void]) -> Table:
    """np.concatenate copies field by field, which is several times slower."""
    raw = np.dtype((np.void, layout.itemsize))
    return np.concatenate([table.view(raw) for table in (empty(layout), *tables)]).view(layout)


def where(table: Table, mask: Mask) -> Table:
    return table if mask.all() else table.take(np.flatnonzero(mask))


def sorted_by(table: Table, column: str) -> Table:
    return table.take(np.argsort(table[column], kind="stable"))


def estimated_bytes(rows: Table) -> Integers:
    """Of allocations: their bytes, and under sampling those of the blocks that they stand for."""
    sizes, weights = rows["bytes"], rows["weight"]
    return sizes if (weights == 1).all() else np.minimum(sizes * weights.astype(np.float64), 1 << 56).astype(np.int64)


def project(table: Table, layout: np.dtype[np.void]) -> Table:
    """The columns that both layouts have; the others are zero."""
    result = np.zeros(len(table), layout)
    for name in set(layout.names or ()) & set(table.dtype.names or ()):
        result[name] = table[name]
    return result


@dataclass
class Chunk:
    """What happened after `start_ns`, up to and including `end_ns`.

    `allocations` began here, and have their end if that is here too. `endings` are of earlier ones.
    """

    start_ns: int
    end_ns: int
    tables: dict[str, Table] = field(default_factory=dict)
    # Blocks from before the recording that have only now been found. A reader never sees them here.
    census: Table | None = None

    def __getitem__(self, name: str) -> Table:
        return self.tables[name] if name in self.tables else empty(LAYOUTS[name])
