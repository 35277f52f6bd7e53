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
MULTIPLIER = 0x9E3779B97F4A7C15  # 2**64 over the golden ratio, for Fibonacci hashing.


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
    NODE = 7  # Not a tensor, but the node that autograd's engine evaluates.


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
    """Numbers the tail-called programs, which are named uprobe_STAGE, sample_STAGE and syscall_STAGE."""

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
# A chain is the list of a thread's open ops. Apart from these two, its key is a hash.
NO_CHAIN = 0
UNKNOWN_CHAIN = 1
BOXED_OP = 0  # The op number of Dispatcher::callBoxed, whose op is named by its arguments.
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
    """Returns the key of an unwind rule, as rule_at in stacks/native.c computes it."""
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
    """Makes a C struct from "name:type" pairs, and then from `more` fields in NumPy's own notation."""
    return np.dtype([*(tuple(field.split(":")) for field in fields.split()), *more], align=True)


BLOCK_KEY = _struct("address:u8 process:u4 device:u2 pool:u2")
LOST_FREE = _struct("first:u8 last:u8")  # The times of the first and the last lost free at one address.
CODE_KEY = _struct("address:u8 process:u8")

# How to walk a process's Python stacks. `threads_head` is 0 where that is not known.
PYTHON = _struct(
    """threads_head:u8 code_type:u8 position_mask:u8 marker_mask:u4 thread_next:u4 thread_id:u4 thread_frame:u4
    has_cframe:u4 cframe_frame:u4 thread_cframe:u4 cframe_previous:u4 string_data:u4 code_first_line:u4 frame_size:u4
    frame_previous:u4 frame_code:u4 frame_position:u4 frame_marker:u4 frame_local:u4 code_name:u4 code_filename:u4
    code_linetable:u4"""
)
# A process's settings.
PROCESS = _struct(
    "c10_start:u8 c10_end:u8",  # The addresses between which libc10 lies.
    ("ops_live", "u8"),  # Whether the entries and exits of ops are probed.
    ("marks_ops", "u8"),  # Whether ops are seen through Hook.OP_MARK instead.
    ("unwinds", "u8"),  # Whether native stacks are captured.
    ("loader_state", "u8"),  # The address of the loader's r_debug, or 0 if the loader has no probe.
    ("sample_bytes", "u8"),  # The mean number of bytes between samples, or 0 to record every block.
    ("metered", "u8"),  # Whether hits are charged to a budget.
    ("epoch", "u8"),  # Part of every stack's key, so changing it makes all stacks new.
    ("loads", "u8"),  # Changes whenever a library is loaded.
    ("rule_salt", "u8"),  # Part of every rule's key. Changes whenever a library is unloaded.
    ("sizes_word", "u8"),  # The word of a TensorImpl that has its number of dimensions; 0 unless tensors are followed.
    ("leaf_vtable", "u8"),  # The vtable of AutogradMeta.
    ("accumulator_vtable", "u8"),  # The vtable of AccumulateGrad.
    ("module_code", "u8"),  # The code object of Module._wrapped_call_impl, once the kernel has met it.
    ("module_mask", "u8"),  # All ones if modules go in events, and 0 if in the keys of stacks.
    ("only_device", "u8"),  # One more than the type of the only device that is recorded, or 0.
    ("async_device", "u8"),  # The device of the last block from cudaMallocAsync, whose frees name none.
    ("gc_collecting", "u8"),  # The address of the cyclic collector's flag, or 0.
    ("gil_locked", "u8"),  # The address of the GIL's `locked`, or 0.
    ("gil_holder", "u8"),  # The address of the GIL's `last_holder`, or 0.
    # How many blocks had their size in a header, as glibc writes it; negative once one had not.
    ("glibc_headers", "i8"),
    ("python", PYTHON),
)
# A process's account under a budget. It may spend until `credit_from_ns + spent_ns * scale` passes the clock.
METER = _struct(
    "trap_ns:u8 scale:u8 credit_from_ns:u8 spent_ns:u8 hits:u8 closed_ns:u8 seen_hits:u8 allocations:u8 frees:u8"
)
MAX_CREDIT_NS = 5_000_000_000  # An idle process saves up the budget of at most this much time.
# A process has separate accounts for malloc and for mappings. Their keys are its number with one of these bits set.
MALLOC_ACCOUNT, MAPPINGS_ACCOUNT = 1 << 31, 1 << 30
MALLOC_SAMPLE_BYTES = 512  # A smaller block is sampled with a chance in proportion to its size.
# A Bloom filter of the 64 KiB ranges that hold code, true as of `version`: see version_of_code in stacks/raw.c.
CODE_FILTER = _struct("version:u8", ("bits", "u1", CODE_FILTER_BYTES))

# `position` has the instruction in its low POSITION_BITS, and the frame's ownership bytes above them.
# `anchor` helps to find the native frame that runs it: see PythonStacks.runs.
PYTHON_FRAME = _struct("code:u8 position:u8 anchor:u8")
NATIVE_FRAME = _struct("pc:u8 sp:u8")
# The frames follow this record. It and any PAGE_RECORDs come ahead of the STACK_RECORD of the same `sender`.
# `link_register` is 0 once the innermost frame has been unwound, and where there is none.
NATIVE_RECORD = _struct(
    "kind:u4 process:u4 sender:u8 rule_salt:u8 frame_pointer:u8 link_register:u8 frames:u4 unwound:u2 sampled:u2"
)
PAGE_RECORD = _struct("kind:u4 process:u4 sender:u8 address:u8", ("words", "u8", STACK_PAGE // 8))
LIBRARY_RECORD = _struct("kind:u4 process:u4 bias:u8 dynamic:u8 name:S1024")
# The Python frames follow this record. If `borrowed` is not 0, those from that number on, counted from 1, belong to
# the thread that waits in backward().
STACK_RECORD = _struct(
    "kind:u4 process:u4 sender:u8 key:u8 chain:u8 module:u8 python_frames:u4 cut:u1 has_ops:u1 borrowed:u2"
)
COPY = _struct("address:u8 size:u8")
# Copies of a code object and of what it points to. The copy of its line table follows.
CODE_RECORD = _struct(
    "kind:u4 process:u4",
    *((name, COPY) for name in ("object", "name", "filename", "linetable")),
    ("object_bytes", "u1", 256),
    ("name_bytes", "u1", 256),
    ("filename_bytes", "u1", 512),
)
CHAIN_RECORD = _struct("kind:u4 op:u4 key:u8 parent:u8 name:S128")
# A plan tells where an op's tensors are. `word` counts the argument registers, and then the words on the stack.
PLAN_ENTRY = _struct("passing:u1 word:u1 argument:u1 spare:u1")
PLAN = _struct("known:u2 arguments:u1 entries:u1", ("entry", PLAN_ENTRY, MAX_TENSOR_ARGUMENTS))
PLAN_IN_REGISTERS, PLAN_USES_STACK = 1, 2  # The values of `known`, which is 0 for an op with no plan.
NO_TENSOR = 0xFFFF  # The `dtype` of an undefined tensor in a list.
SHAPE = _struct("argument:u2 dtype:u2 dimensions:u4 elements:u8", ("sizes", "u8", MAX_DIMENSIONS))
# The shapes follow this record. `lists` has a bit for each argument, which is set if that is a list.
SIGNATURE_RECORD = _struct("kind:u4 shapes:u2 arguments:u1 cut:u1 key:u8 lists:u8")
THREAD_RECORD = _struct("kind:u4 process:u4 tid:u8 name:S16")
# `value` is the child's PID for a fork, the wait status for an exit, and the process's number for a window's end.
LIFECYCLE_RECORD = _struct("kind:u4 pid:u4 time:u8 value:u4 oom_killed:u4")
