"""Makes the edits that compiled programs need before the kernel takes them."""

from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from probes.assembly import PLACEHOLDER

_INSTRUCTION = np.dtype([("opcode", "u1"), ("registers", "u1"), ("offset", "i2"), ("immediate", "i4")])
_LOAD_64, _FROM_MAP = 0x18, 1
_JUMP_CLASSES, _CALL, _EXIT, _GOTO = (5, 6), 0x85, 0x95, 0x05


def _loads_of_maps(code: NDArray[np.void]) -> NDArray[np.bool_]:
    return np.logical_and(code["opcode"] == _LOAD_64, code["registers"] >> 4 == _FROM_MAP)


def maps_of(program: bytes) -> set[int]:
    """Returns the numbers of the maps that a program refers to."""
    code = np.frombuffer(program, _INSTRUCTION)
    return set(code["immediate"][_loads_of_maps(code)].tolist())


def with_maps(program: bytes, descriptors: Mapping[int, int]) -> bytes:
    """Gives each reference to a map another number."""
    code = np.frombuffer(program, _INSTRUCTION).copy()
    uses = _loads_of_maps(code)
    code["immediate"][uses] = [descriptors[number] for number in code["immediate"][uses].tolist()]
    return code.tobytes()


def with_host_values(program: bytes, values: Sequence[int]) -> bytes:
    """Puts each value in place of its placeholder. A 64-bit constant takes two instructions, the low half first."""
    code = np.frombuffer(program, _INSTRUCTION).copy()
    halves = code["immediate"].view(np.uint32)
    uses = np.flatnonzero((code["opcode"][:-1] == _LOAD_64) & (halves[1:] == PLACEHOLDER))
    patched = np.array(values, np.uint64)[halves[uses]]
    halves[uses], halves[uses + 1] = patched & 0xFFFFFFFF, patched >> 32
    return code.tobytes()


def with_explicit_jumps(program: bytes) -> bytes:
    """Puts a jump to the next instruction wherever code falls into a jump's target. The kernel takes them out again.

    Before Linux 6.7 (10e14e9652bf) the verifier refuses a loop that closes by falling through.
    """
    code = np.frombuffer(program, _INSTRUCTION).copy()
    is_jump = np.isin(code["opcode"] & 7, _JUMP_CLASSES) & ~np.isin(code["opcode"], (_CALL, _EXIT))
    jumps = np.flatnonzero(is_jump)
    targets = jumps + code["offset"][jumps] + 1
    places = np.unique(targets[(targets > 0) & ~is_jump[targets - 1] & (code["opcode"][targets - 1] != _EXIT)])
    moved = np.arange(len(code)) + np.searchsorted(places, np.arange(len(code)), "right")
    code["offset"][jumps] = moved[targets] - moved[jumps] - 1
    return np.insert(code, places, np.array((_GOTO, 0, 0, 0), _INSTRUCTION)).tobytes()
