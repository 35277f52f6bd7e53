"""Describes what the search for probe sites needs to know of an instruction, on any architecture."""

import enum
from typing import NamedTuple


class Flow(enum.Enum):
    NEXT = enum.auto()
    JUMP = enum.auto()
    BRANCH = enum.auto()
    CALL = enum.auto()
    INDIRECT_JUMP = enum.auto()
    INDIRECT_CALL = enum.auto()
    RETURN = enum.auto()
    TRAP = enum.auto()


class Instruction(NamedTuple):
    address: int
    size: int
    flow: Flow
    emulated: bool  # The kernel emulates it, which is five times cheaper than a single step.
    target: int | None  # Where it jumps or calls to, or the address that it loads into a register.
    slot: int | None = None  # For a call through the GOT, the entry.


class Entry(NamedTuple):
    """Describes a site at which the arguments of a function are still in their registers."""

    address: int
    pushed: int  # Bytes by which the stack has grown since the function was entered.
    emulated: bool


class Result(NamedTuple):
    """Describes a site at which what a call returned can still be read, as call_result in wrapping.c does."""

    address: int
    register: int  # A word of pt_regs, or else ABOVE_STACK_POINTER or BELOW_FRAME_POINTER.
    distance: int = 0


class Passed(NamedTuple):
    """Describes how the C++ ABI classes an argument: the registers of each kind that it takes, and its size."""

    integers: int
    floats: int
    bytes: int
