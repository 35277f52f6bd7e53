"""Declares what the programs and the collector exchange. Each constant, enum and struct here is declared in C too."""

import enum
from typing import Any

import numpy as np
from numpy.typing import NDArray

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
MULTIPLIER = 0x9E3779B97F4A7C15


class Hook(enum.IntEnum):
    """Tells what a probed instruction means."""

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
    OP_MARK = 17  # One site that every op passes, for kernels on which each site is costly.
    NODE_OUTPUT = 18


class Passing(enum.IntEnum):
    """Tells how an op takes tensors."""

    TENSOR = 1
    OPTIONAL = 2
    OLD_OPTIONAL = 3  # c10::optional, which has its flag first.
    ARRAY = 4
    LIST = 5
    LIST_REFERENCE = 6
    NODE = 7  # No tensor: the node that autograd's engine evaluates.


class Detail(enum.IntEnum):
    """These are the kinds of record in the details ring."""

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
    REFUSAL = 14


class Stage(enum.IntEnum):
    """The programs that capture a stack are called uprobe_NAME, sample_NAME and syscall_NAME."""

    UNWIND = 0
    CODES = 1
    RAW_KEY = 2
    INPUTS = 3


class Unwound(enum.IntEnum):
    """Tells how the kernel's unwinding ended."""

    WHOLE = 0
    CUT = 1
    NEEDS_RULE = 2


class Base(enum.IntEnum):
    """Tells where an unwind rule finds the caller's frame. The names are those of symbolizer.cfi."""

    STACK_POINTER = 1
    FRAME_POINTER = 2
    REALIGNED = 3
    OUTERMOST = 4
    UNKNOWN = 5


STAGES = len(Stage)
NO_CHAIN = 0
UNKNOWN_CHAIN = 1
BOXED_OP = 0
# In place of the number of a register, for a value that has been put on the stack.
ABOVE_STACK_POINTER, BELOW_FRAME_POINTER = 100, 101
POSITION_BITS = 48


def share_of(device: str, inode: int) -> int:
    """Identifies a file from a line of /proc/PID/maps, as shared_file_at in shared.c does."""
    major, minor = (int(part, 16) for part in device.split(":"))
    return (inode ^ (major << 20 | minor) * MULTIPLIER >> 32) % (1 << 32)


def module_key(address: int) -> int:
    """Identifies an nn.Module in an event, as note_module in stacks/python.c does."""
    return address >> 4 & 0xFFFFFFFF


def rule_key(salt: int, pc: int) -> int:
    return (pc ^ salt) * MULTIPLIER % (1 << 64)


def code_filter_bits(spans: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """Returns the bits to set for addresses shifted right by 16, as looks_like_code in stacks/raw.c tests them."""
    hashes = spans * np.uint64(MULTIPLIER)
    bits: NDArray[np.uint64] = np.concatenate([hashes >> 44, hashes >> 24]) % (8 * CODE_FILTER_BYTES)
    return bits


def cookie(process: int, hook: int, pushed: int, argument: int) -> int:
    """Packs what a program learns of the probe site that was hit. decode_hit in core/common.c unpacks it."""
    if not (0 <= hook < 32 and 0 <= argument < 1 << 16):
        raise ValueError(f"hook {hook} or its argument {argument} does not fit in a cookie")
    return process << 32 | argument << 16 | (pushed // 8) << 5 | hook


def _struct(fields: str, *more: tuple[Any, ...]) -> np.dtype[np.void]:
    """Makes a C struct from "name:type" pairs, which are followed by any arrays and nested structs."""
    return np.dtype([*(tuple(field.split(":")) for field in fields.split()), *more], align=True)


BLOCK_KEY = _struct("address:u8 process:u4 device:u2 pool:u2")
LOST_FREE = _struct("first:u8 last:u8")
CODE_KEY = _struct("address:u8 process:u8")

# How to walk a process's Python stacks. `threads_head` is 0 where that is not known.
PYTHON = _struct(
    """threads_head:u8 code_type:u8 position_mask:u8 marker_mask:u4 thread_next:u4 thread_id:u4 thread_frame:u4
    has_cframe:u4 cframe_frame:u4 thread_cframe:u4 cframe_previous:u4 string_data:u4 code_first_line:u4 frame_size:u4
    frame_previous:u4 frame_code:u4 frame_position:u4 frame_marker:u4 frame_local:u4 code_name:u4 code_filename:u4
    code_linetable:u4"""
)
PROCESS = _struct(
    "c10_start:u8 c10_end:u8 ops_live:u8 marks_ops:u8 unwinds:u8 loader_state:u8 sample_bytes:u8 metered:u8",
    ("epoch", "u8"),  # Part of every stack's key, so changing it makes all stacks new.
    ("loads", "u8"),  # Changes whenever a library is loaded.
    ("rule_salt", "u8"),  # Part of every rule's key. Changes whenever a library is unloaded.
    ("sizes_word", "u8"),  # Of TensorImpl; 0 unless tensors are followed.
    ("leaf_vtable", "u8"),  # Of AutogradMeta.
    ("accumulator_vtable", "u8"),
    ("module_code", "u8"),  # Of Module._wrapped_call_impl, once the kernel has met it.
    ("module_mask", "u8"),  # All ones if modules go in events, and 0 if in the keys of stacks.
    ("only_device", "u8"),  # One more than the type of the only device that is recorded, or 0.
    ("async_device", "u8"),  # That of the last block from cudaMallocAsync, whose frees name none.
    ("gc_collecting", "u8"),  # The address of the cyclic collector's flag, or 0.
    *(("gil_locked", "u8"), ("gil_holder", "u8")),  # The addresses of the GIL's `locked` and `last_holder`, or 0.
    # How many blocks had their size in a header, as glibc writes it; negative once one had not.
    ("glibc_headers", "i8"),
    ("python", PYTHON),
)
# A process's account under a budget. It may spend until `credit_from_ns + spent_ns * scale` passes the clock.
METER = _struct(
    "trap_ns:u8 scale:u8 credit_from_ns:u8 spent_ns:u8 hits:u8 closed_ns:u8 seen_hits:u8 allocations:u8 frees:u8"
)
MAX_CREDIT_NS = 5_000_000_000
# With one of these bits, a process's number is the key of another account.
MALLOC_ACCOUNT, MAPPINGS_ACCOUNT = 1 << 31, 1 << 30
MALLOC_SAMPLE_BYTES = 512  # A smaller block is sampled with a chance in proportion to its size.
# A Bloom filter of the 64 KiB ranges that hold code, true as of `version`: see version_of_code in stacks/raw.c.
CODE_FILTER = _struct("version:u8", ("bits", "u1", CODE_FILTER_BYTES))

# `position` has the instruction in its low POSITION_BITS, and the frame's ownership bytes above them.
# `anchor` helps to find the native frame that runs it: see PythonStacks.runs.
PYTHON_FRAME = _struct("code:u8 position:u8 anchor:u8")
NATIVE_FRAME = _struct("pc:u8 sp:u8")
# Its frames follow it. It and any pages come ahead of the stack record of the same `sender`.
# `link_register` is 0 once the innermost frame has been unwound, and where there is none.
NATIVE_RECORD = _struct(
    "kind:u4 process:u4 sender:u8 rule_salt:u8 frame_pointer:u8 link_register:u8 frames:u4 unwound:u2 sampled:u2"
)
PAGE_RECORD = _struct("kind:u4 process:u4 sender:u8 address:u8", ("words", "u8", STACK_PAGE // 8))
LIBRARY_RECORD = _struct("kind:u4 process:u4 bias:u8 dynamic:u8 name:S1024")
# Its frames follow it. From number `borrowed`, counted from 1, they are those of the thread that waits in backward().
STACK_RECORD = _struct(
    "kind:u4 process:u4 sender:u8 key:u8 chain:u8 module:u8 python_frames:u4 cut:u1 has_ops:u1 borrowed:u2"
)
COPY = _struct("address:u8 size:u8")
# Copies of a code object and of what it points to. The copy of its line table follows.
CODE_RECORD = _struct(
    "kind:u4 process:u4",
    *((name, COPY) for name in ("object", "name", "filename", "linetable")),
    *(("object_bytes", "u1", 256), ("name_bytes", "u1", 256), ("filename_bytes", "u1", 512)),
)
CHAIN_RECORD = _struct("kind:u4 op:u4 key:u8 parent:u8 name:S128")
# `word` counts the argument registers, and then the words on the stack.
PLAN_ENTRY = _struct("passing:u1 word:u1 argument:u1 spare:u1")
PLAN = _struct("known:u2 arguments:u1 entries:u1", ("entry", PLAN_ENTRY, MAX_TENSOR_ARGUMENTS))
PLAN_IN_REGISTERS, PLAN_USES_STACK = 1, 2  # As `known`.
NO_TENSOR = 0xFFFF  # As a dtype.
SHAPE = _struct("argument:u2 dtype:u2 dimensions:u4 elements:u8", ("sizes", "u8", MAX_DIMENSIONS))
# Its shapes follow it. `lists` has a bit for each argument.
SIGNATURE_RECORD = _struct("kind:u4 shapes:u2 arguments:u1 cut:u1 key:u8 lists:u8")
THREAD_RECORD = _struct("kind:u4 process:u4 tid:u8 name:S16")
# `value` is the child's PID for a fork, and the wait status for an exit.
LIFECYCLE_RECORD = _struct("kind:u4 pid:u4 time:u8 value:u4 oom_killed:u4")
