"""Gives a stack as one list of frames, for formats that have no place for ops, cuts or missing stacks."""

from tracer.analysis.replay.view import View
from tracer.model.definitions import NATIVE_ORIGINS, Frame, Origin
from tracer.reports.parts.text import short_path

OP = "op"  # The origin of a frame that stands for an op or an autograd node.
NO_FRAMES = Frame("[no frames]", None, None, Origin.UNKNOWN)
_CUT = Frame("[cut]", None, None, Origin.UNKNOWN)


def call_path(view: View, number: int, native: bool = True) -> list[Frame]:
    """Returns a stack's frames, innermost first, and always at least one.

    Native frames show the ops in their places. Where there are none, the ops are added as the innermost frames.
    """
    stack, frames = view.definitions.stacks[number], view.sites.frames(number)
    if not native and any(frame.origin not in NATIVE_ORIGINS for frame in frames):
        frames = [frame for frame in frames if frame.origin not in NATIVE_ORIGINS]
    if not any(frame.origin in NATIVE_ORIGINS for frame in frames):
        names = [*reversed(stack.ops or ()), *filter(None, [stack.node])]
        frames = [*(Frame(name, None, None, OP) for name in names), *frames]
    return [*frames, _CUT] if stack.cut else frames or [NO_FRAMES]


def location(frame: Frame) -> str | None:
    """Returns the file and line, as `job.py:12`."""
    if frame.file is None:
        return None
    return short_path(frame.file) + ("" if frame.line is None else f":{frame.line}")
