"""Unwinds a copy of a stack. probes/bpf/native.c does the same to the stack itself."""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from symbolizer.cfi import Base, Rule

_MAX_GUESSES = 32


@dataclass
class StackCopy:
    start: int
    data: bytes

    def word(self, address: int) -> int:
        """0 outside the copy."""
        at = address - self.start
        return int.from_bytes(self.data[at : at + 8], "little") if 0 <= at <= len(self.data) - 8 else 0


@dataclass
class Unwound:
    # The address to look up, which for a caller is its return address less one, and the stack pointer.
    frames: list[tuple[int, int]] = field(default_factory=list)
    whole: bool = False


def unwind(stack: StackCopy, pc: int, sp: int, fp: int, rule_at: Callable[[int], Rule], limit: int) -> Unwound:
    result = Unwound()
    while pc > 0 and len(result.frames) < limit:
        result.frames.append((pc, sp))
        rule = rule_at(pc)
        if rule.base in (Base.OUTERMOST, Base.UNKNOWN):
            result.whole = rule.base is Base.OUTERMOST
            break
        if rule.base is Base.REALIGNED:
            above, fp = stack.word(fp - rule.offset), stack.word(fp)
        else:
            above = rule.offset + (sp if rule.base is Base.STACK_POINTER else fp)
            fp = stack.word(above - rule.saved_frame_pointer) if rule.saved_frame_pointer else fp
        if above <= sp:
            break
        pc, sp = stack.word(above - 8) - 1, above
    return result


def resume_by_scanning(
    stack: StackCopy, sp: int, fp: int, rule_at: Callable[[int], Rule], may_return_to: Callable[[int], bool], limit: int
) -> Unwound | None:
    """The callers of code that has no rules, such as oneDNN's generated kernels.

    Takes the nearest return address from which the rules lead all the way to the thread's start.
    """
    first = max(0, sp - stack.start) // 8
    words = np.frombuffer(stack.data, "<u8", len(stack.data) // 8)[first : first + 4096].tolist()
    frame_pointers, guesses = [fp], 0
    for index, word in enumerate(words):
        above = stack.start + 8 * (first + index + 1)
        if above <= word < stack.start + len(stack.data):
            frame_pointers.append(word)
        elif word >> 16 and may_return_to(word):
            # The function saved its caller's frame pointer among its first pushes, or left it alone.
            for candidate in dict.fromkeys([*frame_pointers[:-4:-1], fp]):
                if (result := unwind(stack, word - 1, above, candidate, rule_at, limit)).whole:
                    return result
            if (guesses := guesses + 1) == _MAX_GUESSES:
                break
    return None
