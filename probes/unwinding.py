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


def pack_rule(base: Base, offset: int, saved_frame_pointer: int) -> int:
    """In 26 bits, as native.c takes it apart."""
    if offset % 8 or saved_frame_pointer % 8 or not (0 <= offset < 8 << 16 and saved_frame_pointer < 8 << 7):
        return Base.UNKNOWN
    return offset // 8 << 10 | saved_frame_pointer // 8 << 3 | base


NATIVE_FRAME = np.dtype([("pc", "u8"), ("sp", "u8")], align=True)
# Followed by its frames. A NATIVE record, and any pages, come ahead of the STACK record of the same `sender`.
NATIVE = np.dtype(
    [
        ("kind", "u4"),
        ("process", "u4"),
        ("sender", "u8"),
        ("rule_salt", "u8"),
        ("frame_pointer", "u8"),
        ("frames", "u4"),
        ("unwound", "u2"),
        ("sampled", "u2"),
    ],
    align=True,
)
