"""Holds what an export says of its trace, as it is read away from the terminal that showed the warnings."""

from tracer.analysis.replay.view import View
from tracer.reports.parts.header import warnings


def caveats(view: View) -> list[str]:
    """Lists what is missing or estimated. Checksums are verified first, as an export may have read only a part."""
    for _ in view.chunks(()):
        pass
    estimate = ["figures are estimates, as only some allocations were recorded"] if view.is_estimate else []
    return [*warnings(view), *estimate]


def epoch_offset_ns(view: View) -> int:
    """Returns the offset from the trace's clock to Unix time, or 0 if the trace has no plausible date."""
    recording = view.definitions.recording
    if not 0 < recording.wall_time < 1 << 32:
        return 0
    return int(recording.wall_time * 1e9) - recording.start_ns
