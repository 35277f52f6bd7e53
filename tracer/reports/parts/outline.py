"""Outlines in a few lines where a job's memory and its time go."""

from collections import Counter
from collections.abc import Iterator

import numpy as np

from tracer.analysis.memory.peak import shares
from tracer.analysis.replay.view import View
from tracer.analysis.time.wall import ThreadTime, WallTime, by_line
from tracer.model.devices import CPU, device_name
from tracer.reports.parts import text
from tracer.reports.parts.fitting import columns, paragraph, shortened
from tracer.reports.parts.peak import PeakSummary
from tracer.reports.parts.processes import who_text
from tracer.reports.parts.shared import Json, site_json, site_with_source
from tracer.reports.parts.wall import ACTIVITY_WORDS, split_json, steps_json

_LINES_SHOWN = 3
_LEAST_SHARE = 0.03


class Outline:
    """Outlines a job's peak and the time of its first leading thread, which stands for all as ranks are alike."""

    def __init__(self, view: View, wall: WallTime | None) -> None:
        self._view, self._wall = view, wall
        # The labels that it infers are for the blocks of the peak alone, so other reports must not see them.
        self._peak = PeakSummary(view.derive()) if view.definitions.recording.memory else None
        self._sites = shares(view, self._peak.peak.live)[:_LINES_SHOWN] if self._peak else []
        self._leader = wall.leaders[0] if wall and wall.leaders else None
        stacks = self._leader.by_stack() if self._leader else Counter[int]()
        self._lines = list(by_line(view, stacks).values())[:_LINES_SHOWN]

    def _memory_json(self, summary: PeakSummary) -> Json | None:
        if (device := summary.peak.device) is None:
            return None
        return {
            **{"device": device_name(device), "bytes": summary.peak.bytes, **summary.json()},
            "categories": {each.key["category"] or "unknown": each.bytes for each in summary.categories},
            "sites": [site_json(self._view, each.stack) | {"bytes": each.bytes} for each in self._sites],
        }

    def _time_json(self, leader: ThreadTime) -> Json:
        lines = [site_json(self._view, stack) | {"wall_ns": time} for stack, time in self._lines]
        who = {"pid": self._view.processes[leader.process].pid, "wall_ns": leader.total_ns}
        return who | steps_json(leader) | {"split": split_json(leader.split), "lines": lines}

    def json(self) -> Json:
        return {
            "memory": self._memory_json(self._peak) if self._peak else None,
            "time": self._time_json(self._leader) if self._leader else None,
        }

    def _rows(self, rows: list[tuple[int, int]], whole: int) -> Iterator[str]:
        for stack, amount in rows:
            if amount >= _LEAST_SHARE * whole:
                place = text.clean(site_with_source(self._view.sites, stack))
                yield f"  {text.share(amount, whole):>6}  {shortened(place, columns() - 10)}"

    def _memory_lines(self, summary: PeakSummary) -> Iterator[str]:
        if (device := summary.peak.device) is None:
            return
        is_whole = not self._view.has_gaps and not summary.lacks_census
        size = f"{'' if is_whole else 'no less than '}{text.size(summary.peak.bytes)}"
        parts = f": {summary.categories_text(_LEAST_SHARE)}" if summary.categories else ""
        what = "Tensors and heap" if self._view.has_heap and device == CPU else "Tensors"
        yield from ("", *paragraph(f"{what} on {device_name(device)} peak at {size}{parts}."))
        yield from self._rows([(each.stack, each.bytes) for each in self._sites], summary.peak.bytes)

    def _time_lines(self, leader: ThreadTime) -> Iterator[str]:
        who, times = who_text([self._view.processes[leader.process]]), np.diff(leader.step_edges)
        parts = [(each, leader.share(each)) for each, _ in leader.split.most_common()]
        split = ", ".join(f"{share:.0%} {ACTIVITY_WORDS[each]}" for each, share in parts if share >= _LEAST_SHARE)
        opening = f"The busiest thread of {who} spends"
        if len(times):
            opening = f"A step of {who} takes {text.duration(float(np.median(times)))}:"
        yield from ("", *paragraph(f"{opening} {split}."), *self._rows(self._lines, leader.total_ns))

    def lines(self) -> Iterator[str]:
        if self._peak:
            yield from self._memory_lines(self._peak)
        if self._leader:
            yield from self._time_lines(self._leader)
