"""Holds what an export says of its trace, as it is read away from the terminal that showed the warnings."""

import math
from collections import deque

from tracer.analysis.replay.view import View
from tracer.reports.parts.header import warnings


def caveats(view: View) -> list[str]:
    """Lists what is missing or estimated. Checksums are verified first, as an export may have read only a part."""
    deque(view.chunks(()), maxlen=0)
    estimate = ["figures are estimates, as only some allocations were recorded"] if view.is_estimate else []
    return [*warnings(view), *estimate]


def epoch_offset_ns(view: View) -> int:
    """Returns what turns a time of the trace into one since 1970."""
    recording = view.definitions.recording
    seconds = recording.wall_time if math.isfinite(recording.wall_time) and 0 < recording.wall_time < 1 << 32 else 0
    return int(seconds * 1e9) - recording.start_ns if seconds else 0
