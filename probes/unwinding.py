"""What the kernel's unwinder and the collector exchange: rules one way, and frames the other."""

import enum

import numpy as np

MULTIPLIER = 0x9E3779B97F4A7C15


class Unwound(enum.IntEnum):
    """How the kernel's unwinding ended."""

    WHOLE = 0
    CUT = 1
    NEEDS_RULE = 2


class Base(enum.IntEnum):
    """Named as in symbolizer.cfi."""

    STACK_POINTER = 1
    FRAME_POINTER = 2
    REALIGNED = 3
    OUTERMOST = 4
    UNKNOWN = 5


def rule_key(salt: int, pc: int) -> int:
    return (pc ^ salt) * MULTIPLIER % (1 << 64)


NATIVE_FRAME = np.dtype([("pc", "u8"), ("sp", "u8")], align=True)
# Followed by its frames. A NATIVE record, and any pages, come ahead of the STACK record of the same `sender`.
NATIVE = np.dtype(
    [
        ("kind", "u4"),
        ("process", "u4"),
        ("sender", "u8"),
        ("rule_salt", "u8"),
        ("frame_pointer", "u8"),
        ("link_register", "u8"),  # 0 once the innermost frame has been unwound, and where there is none.
        ("frames", "u4"),
        ("unwound", "u2"),
        ("sampled", "u2"),
    ],
    align=True,
)
