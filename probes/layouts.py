"""What the probes and the collector exchange. The C declarations are generated from these."""

import enum
from typing import Any

import numpy as np
from numpy.typing import NDArray

from probes.unwinding import MULTIPLIER, NATIVE, NATIVE_FRAME, Base, Unwound

MAX_PYTHON_FRAMES = 256
MAX_NATIVE_FRAMES = 512
MAX_OP_DEPTH = 64
STACK_PAGE = 4096
MAX_STACK_PAGES = 16
CODE_FILTER_BYTES = 1 << 17
MAX_TENSOR_ARGUMENTS = 32
MAX_SHAPES = 128
MAX_DIMENSIONS = 8
MAX_OPS = 1 << 14


class Site(enum.IntEnum):
    """What a probed instruction means."""

    CPU_ALLOCATE = 1
    CPU_FREE = 2
    CPU_OUT_OF_MEMORY = 3
    DEVICE_REPORT = 4
    DEVICE_OUT_OF_MEMORY = 5
    CODE_FREE = 6
    OP_ENTRY = 7
    OP_EXIT = 8
    CATCH = 9
    LOADER = 10
    WRAP_BEGIN = 11
    WRAP_SIZE = 12
    WRAP_OWN = 13
    WRAP_END = 14
    TENSOR_CREATE = 15
    TENSOR_DESTROY = 16
    OP_MARK = 17  # One site that every op passes, for kernels on which each site is dear.
    NODE_OUTPUT = 18


class Event(enum.IntEnum):
    ALLOCATE = 1
    FREE = 2
    LOST_FREE = 3  # Never in the ring: the collector makes it from the lost_frees map.
    OUT_OF_MEMORY = 4
    OP_RETURNED = 5
    OP_RAISED = 6
    OP_VANISHED = 7
    SAMPLE = 8
    BORROW = 9  # A wrap with no deleter.
    TENSOR_CREATE = 10
    TENSOR_DESTROY = 11
    TENSOR_SEEN = 12
    TENSOR_GRADIENT = 13


class Seen(enum.IntFlag):
    """The `source` of a TENSOR_SEEN event."""

    DIFFERENTIABLE = 1
    HAS_HISTORY = 2
    ACCUMULATED = 4  # Into a leaf's gradient.
    OUTERMOST = 8


class Passing(enum.IntEnum):
    """How an op takes tensors."""

    TENSOR = 1
    OPTIONAL = 2
    OLD_OPTIONAL = 3  # c10::optional, which has its flag first.
    ARRAY = 4
    LIST = 5
    LIST_REFERENCE = 6
    NODE = 7  # No tensor: the node that autograd's engine evaluates.


class Detail(enum.IntEnum):
    STACK = 1
    CODE = 2
    CHAIN = 3
    THREAD = 4
    FORK = 5
    VFORK = 6
    EXEC = 7
    EXIT = 8
    NATIVE = 9
    STACK_PAGE = 10
    LIBRARY = 11
    SIGNATURE = 12
    WINDOW_END = 13


class Counter(enum.IntEnum):
    """Named as in tracer.model.losses."""

    ALLOCATIONS = 0
    FREES = 1
    OPS = 2
    UNPLACED_FREES = 3
    STACKS = 4
    SAMPLES = 5
    OP_NAMES = 6
    DEEP_OPS = 7
    TENSORS = 8


class Stage(enum.IntEnum):
    """The programs that capture a stack are called uprobe_NAME and sample_NAME."""

    UNWIND = 0
    CODES = 1
    RAW_KEY = 2
    INPUTS = 3


NO_CHAIN = 0
UNKNOWN_CHAIN = 1
BOXED_OP = 0
# In place of the number of a register, for a value that has been put on the stack.
ABOVE_STACK_POINTER, BELOW_FRAME_POINTER = 100, 101
POSITION_BITS = 48


def share_of(device: str, inode: int) -> int:
    """As shared_file_at in shared.c has it, from a line of /proc/PID/maps."""
    major, minor = (int(part, 16) for part in device.split(":"))
    return (inode ^ (major << 20 | minor) * MULTIPLIER >> 32) % (1 << 32)


def code_filter_bits(spans: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """The bits to set for addresses shifted right by 16, as looks_like_code in stacks/raw.c tests them."""
    hashes = spans * np.uint64(MULTIPLIER)
    bits: NDArray[np.uint64] = np.concatenate([hashes >> 44, hashes >> 24]) % (8 * CODE_FILTER_BYTES)
    return bits


def cookie(process: int, site: Site, pushed: int = 0, op: int = 0) -> int:
    """What a program learns of the site that it was hit at. `struct hit` in common.c takes it apart."""
    return process << 32 | op << 16 | (pushed // 8) << 5 | site


def _struct(*fields: tuple[Any, ...]) -> np.dtype[np.void]:
    return np.dtype(list(fields), align=True)


# For an op, `address` is its start time, `size` its own time, `key` its chain and `extra` its signature.
# For a tensor, `address` is the object, `size` its storage's data and `share` the number of losses so far.
# Its `extra` is its scope: see current_scope in threads.c. For a gradient, that is its owner's data.
# For a block that is not shared, `share` is the low half of its scope, and `extra` its op's signature.
EVENT = _struct(
    ("time", "u8"),
    ("address", "u8"),
    ("size", "i8"),
    ("key", "u8"),
    ("extra", "u8"),
    ("process", "u4"),
    ("tid", "u4"),
    ("share", "u4"),
    ("device", "u2"),
    ("source", "u1"),
    ("kind", "u1"),
)
BLOCK = _struct(("address", "u8"), ("process", "u4"), ("device", "u2"), ("source", "u2"))
LOST_FREE = _struct(("first", "u8"), ("last", "u8"))
CODE_KEY = _struct(("address", "u8"), ("process", "u8"))

# How to walk a process's Python stacks. `threads_head` is 0 where that is not known.
PYTHON = _struct(
    ("threads_head", "u8"),
    ("code_type", "u8"),
    ("position_mask", "u8"),
    *(
        (name, "u4")
        for name in (
            "marker_mask",
            "thread_next",
            "thread_id",
            "thread_frame",
            "has_cframe",
            "cframe_frame",
            "thread_cframe",
            "cframe_previous",
            "string_data",
            "code_first_line",
            "frame_size",
            "frame_previous",
            "frame_code",
            "frame_position",
            "frame_marker",
            "frame_local",
            "code_name",
            "code_filename",
            "code_linetable",
        )
    ),
)
PROCESS = _struct(
    ("epoch", "u8"),  # Part of every stack's key, so changing it makes all stacks new.
    ("c10_start", "u8"),
    ("c10_end", "u8"),
    ("ops_live", "u8"),
    ("unwinds", "u8"),
    ("loader_state", "u8"),
    ("loads", "u8"),  # Changes whenever a library is loaded.
    ("rule_salt", "u8"),  # Part of every rule's key. Changes whenever a library is unloaded.
    ("marks_ops", "u8"),
    ("sample_bytes", "u8"),
    ("metered", "u8"),
    ("sizes_word", "u8"),  # Of TensorImpl; 0 unless tensors are followed.
    ("leaf_vtable", "u8"),  # Of AutogradMeta.
    ("accumulator_vtable", "u8"),
    ("module_code", "u8"),  # Of Module._wrapped_call_impl, once the kernel has met it.
    ("python", PYTHON),
)
# A process's account under a budget. It may spend until `credit_from_ns + spent_ns * scale` passes the clock.
METER = _struct(
    *(
        (name, "u8")
        for name in (
            "trap_ns",
            "scale",
            "credit_from_ns",
            "spent_ns",
            "hits",
            "closed_ns",
            "seen_hits",
            "allocations",
            "frees",
        )
    )
)
MAX_CREDIT_NS = 5_000_000_000

# `position` has the instruction in its low POSITION_BITS, and the frame's ownership bytes above them.
# `anchor` helps to find the native frame that runs it: see PythonStacks.runs.
PYTHON_FRAME = _struct(("code", "u8"), ("position", "u8"), ("anchor", "u8"))
PAGE = _struct(("kind", "u4"), ("process", "u4"), ("sender", "u8"), ("address", "u8"), ("words", "u8", STACK_PAGE // 8))
LIBRARY = _struct(("kind", "u4"), ("process", "u4"), ("bias", "u8"), ("dynamic", "u8"), ("name", "S1024"))
# A Bloom filter of the 64 KiB spans that hold code, true of the libraries as of `loads`.
CODE_FILTER = _struct(("loads", "u8"), ("bits", "u1", CODE_FILTER_BYTES))
# Followed by its frames.
STACK = _struct(
    ("kind", "u4"),
    ("process", "u4"),
    ("sender", "u8"),
    ("key", "u8"),
    ("chain", "u8"),
    ("module", "u8"),
    ("python_frames", "u4"),
    ("cut", "u1"),
    ("has_ops", "u1"),
    ("borrowed", "u2"),  # The frames are those of the thread that waits in backward().
)
COPY = _struct(("address", "u8"), ("size", "u8"))
# Copies of a code object and of what it points to, followed by the copy of its line table.
CODE = _struct(
    ("kind", "u4"),
    ("process", "u4"),
    *((name, COPY) for name in ("object", "name", "filename", "linetable")),
    ("object_bytes", "u1", 256),
    ("name_bytes", "u1", 256),
    ("filename_bytes", "u1", 512),
)
CHAIN = _struct(("kind", "u4"), ("op", "u4"), ("key", "u8"), ("parent", "u8"), ("name", "S128"))
# `word` counts the argument registers, and then the words on the stack.
PLAN_ENTRY = _struct(("passing", "u1"), ("word", "u1"), ("argument", "u1"), ("spare", "u1"))
PLAN = _struct(("known", "u2"), ("arguments", "u1"), ("entries", "u1"), ("entry", PLAN_ENTRY, MAX_TENSOR_ARGUMENTS))
PLAN_IN_REGISTERS, PLAN_USES_STACK = 1, 2  # As `known`.
NO_TENSOR = 0xFFFF  # As a dtype.
SHAPE = _struct(
    ("argument", "u2"), ("dtype", "u2"), ("dimensions", "u4"), ("elements", "u8"), ("sizes", "u8", MAX_DIMENSIONS)
)
# Followed by its shapes. `lists` has a bit for each argument.
SIGNATURE = _struct(
    ("kind", "u4"), ("shapes", "u2"), ("arguments", "u1"), ("cut", "u1"), ("key", "u8"), ("lists", "u8")
)
THREAD = _struct(("kind", "u4"), ("process", "u4"), ("tid", "u8"), ("name", "S16"))
# `value` is the child's PID for a fork, and the wait status for an exit.
LIFECYCLE = _struct(("kind", "u4"), ("pid", "u4"), ("time", "u8"), ("value", "u4"), ("oom_killed", "u4"))

STRUCTS = {
    "event": EVENT,
    "block": BLOCK,
    "lost_free": LOST_FREE,
    "code_key": CODE_KEY,
    "python": PYTHON,
    "process": PROCESS,
    "meter": METER,
    "python_frame": PYTHON_FRAME,
    "native_frame": NATIVE_FRAME,
    "native_record": NATIVE,
    "page_record": PAGE,
    "library_record": LIBRARY,
    "code_filter": CODE_FILTER,
    "stack_record": STACK,
    "copy": COPY,
    "code_record": CODE,
    "chain_record": CHAIN,
    "plan_entry": PLAN_ENTRY,
    "plan": PLAN,
    "shape": SHAPE,
    "signature_record": SIGNATURE,
    "thread_record": THREAD,
    "lifecycle_record": LIFECYCLE,
}
ENUMS = {
    "SITE": Site,
    "EVENT": Event,
    "DETAIL": Detail,
    "COUNT": Counter,
    "UNWOUND": Unwound,
    "BASE": Base,
    "STAGE": Stage,
    "SEEN": Seen,
    "PASSING": Passing,
}
CONSTANTS = {
    "MAX_PYTHON_FRAMES": MAX_PYTHON_FRAMES,
    "MAX_NATIVE_FRAMES": MAX_NATIVE_FRAMES,
    "STACK_PAGE": STACK_PAGE,
    "MAX_STACK_PAGES": MAX_STACK_PAGES,
    "CODE_FILTER_BYTES": CODE_FILTER_BYTES,
    "MULTIPLIER": MULTIPLIER,
    "MAX_OP_DEPTH": MAX_OP_DEPTH,
    "MAX_TENSOR_ARGUMENTS": MAX_TENSOR_ARGUMENTS,
    "MAX_SHAPES": MAX_SHAPES,
    "MAX_DIMENSIONS": MAX_DIMENSIONS,
    "MAX_OPS": MAX_OPS,
    "PLAN_USES_STACK": PLAN_USES_STACK,
    "MAX_CREDIT_NS": MAX_CREDIT_NS,
    "NO_TENSOR": NO_TENSOR,
    "NO_CHAIN": NO_CHAIN,
    "UNKNOWN_CHAIN": UNKNOWN_CHAIN,
    "BOXED_OP": BOXED_OP,
    "POSITION_BITS": POSITION_BITS,
    "SOURCE_SHARED": 1,
    "SOURCE_WRAPPED": 2,
    "DEVICE_CPU": 0,
    "ABOVE_STACK_POINTER": ABOVE_STACK_POINTER,
    "BELOW_FRAME_POINTER": BELOW_FRAME_POINTER,
    "STAGES": len(Stage),
    "COUNTERS": len(Counter),
}
