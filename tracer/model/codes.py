"""Defines the codes that columns hold. Their numbers are part of the trace format, so they are only ever added."""

import enum


class State(enum.IntEnum):
    LIVE = 0  # With an `end_ns`, it was live when its process ended.
    FREED = 1
    UNKNOWN = 2  # Its free may have been lost.


class Domain(enum.IntEnum):
    """Names the kind of memory that a block is. A block can lie inside one of a later domain, and in no other."""

    TENSOR = 0
    PINNED = 1
    NUMPY = 2
    PYTHON = 3
    SEGMENT = 4  # What a GPU's caching allocator has taken from the driver.
    MALLOC = 5
    MMAP = 6


class Provider(enum.IntEnum):
    """Tells where a tensor's bytes come from. The trace, JSON and SQL call this `source`."""

    ALLOCATOR = 0
    SHARED = 1  # Shared memory, or a mapped file.
    WRAPPED = 2  # Someone else's buffer, as with from_numpy.


class Gauge(enum.IntEnum):
    """Names the readings of a process's memory, in bytes."""

    ANONYMOUS = 0
    FILE = 1
    SWAP = 2
    HEAP_FREE = 3
    PRIVATE = 4  # The only one of these five that a forked worker has.
    ALLOCATED = 5
    RESERVED = 6
    DRIVER = 7
    MAPPED = 8  # Its whole address space, with pages that were never touched.


class Evidence(enum.IntFlag):
    """Records what has been seen of a block, from which its category follows."""

    VIEWED = enum.auto()  # By a tensor.
    TAKEN = enum.auto()  # As an op's input.
    TEMPORARY = enum.auto()  # It began and ended within one outermost op or one autograd node.
    DERIVED = enum.auto()  # From a tensor that requires a gradient.
    CONSUMED = enum.auto()  # By an op that also took a tensor that requires a gradient.
    PARAMETER = enum.auto()
    GRADIENT = enum.auto()
    OPTIMIZER_STATE = enum.auto()


class WindowState(enum.IntEnum):
    """Tells whether the probes were attached, under a budget."""

    OPEN = 0
    CLOSING = 1  # The blocks that were live end with it, as unknown.
    RESTING = 2


class Outcome(enum.IntEnum):
    RETURNED = 0
    RAISED = 1
    UNKNOWN = 2  # Its end was not seen; `end_ns` is when that was noticed.


DEVICE_GAUGES = (Gauge.ALLOCATED, Gauge.RESERVED, Gauge.DRIVER)


class Category(enum.IntEnum):
    UNKNOWN = 0
    PARAMETER = 1
    GRADIENT = 2
    OPTIMIZER_STATE = 3
    ACTIVATION = 4
    INPUT = 5
    TEMPORARY = 6
    AUTOGRAD_DETAIL = 7

    @property
    def label(self) -> str | None:
        """Returns the name that JSON has for it."""
        return self.name.lower() if self else None
