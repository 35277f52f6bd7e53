"""Prepares the data of the timeline and the flame graph, cut down to a size that does not depend on the trace."""

import functools
import json
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tracer.analysis.leaks.leak import Leak
from tracer.analysis.memory.history import MemoryHistory, TimeHistory
from tracer.analysis.memory.stack_sums import Measure
from tracer.analysis.replay.grouping import Key
from tracer.analysis.replay.scan import Analysis, scan
from tracer.analysis.replay.view import View
from tracer.model.codes import Category
from tracer.model.definitions import NATIVE_ORIGINS, Frame, Origin
from tracer.model.devices import device_name
from tracer.model.tables import Integers
from tracer.reports.exports.page.wording import shown
from tracer.reports.exports.paths import call_path, location
from tracer.reports.parts import text
from tracer.reports.parts.shared import Json

_BUDGET = 5_000_000  # Of JSON.
_MOST_STACKS = 4096
_MOST_DEPTH = 80
_MOST_DEVICES = 16
_NAMED_SITES = 9
_OTHER_SITES = -1
# Every call of a module has these two, which double a graph's height.
_MODULE_CALLS = ("_call_impl", "_wrapped_call_impl")
_SMALLER = Frame("[smaller stacks]", None, None, Origin.UNKNOWN)
_DEEPER = Frame("[more frames]", None, None, Origin.UNKNOWN)


@dataclass
class _Chart:
    """A chart shows a device's memory or a kind of time. A key's stack is negative where it stands for a site."""

    name: str
    keys: list[Key]
    grids: dict[str, Integers]
    leaking: frozenset[int] = frozenset()

    @functools.cached_property
    def importance(self) -> np.ndarray[tuple[int], np.dtype[np.float64]]:
        """Returns a group's largest share of any measure."""
        sums = [grid.sum(axis=1, dtype=float) for grid in self.grids.values()]
        if "live" in self.grids:
            sums.append(self.grids["live"][:, self.grids["live"].sum(axis=0).argmax()].astype(float))
        return np.max([each / max(1.0, each.sum()) for each in sums], axis=0)


def _runs(values: Integers) -> list[int]:
    """Pairs of a length and the value that is repeated."""
    starts = np.flatnonzero(np.diff(values, prepend=values[0] - 1))
    return np.stack([np.diff(starts, append=len(values)), values[starts]], axis=1).ravel().tolist()


class Charts:
    def __init__(self, view: View, leaks: Sequence[Leak], *others: Analysis) -> None:
        """`others` are fed by the same pass over the trace."""
        self._view = view
        first: dict[tuple[object, ...], int] = {}
        stacks = range(len(view.definitions.stacks))
        alike = np.array([first.setdefault(self._likeness(n), n) for n in stacks], np.int64)
        self._charts: list[_Chart] = []
        memory = MemoryHistory(view, alike, self._by_site)
        times = [TimeHistory(view, measure, alike, self._by_site) for measure in (Measure.CPU, Measure.OPS)]
        scan(view, memory, *times, *others)
        devices = memory.devices if view.definitions.recording.memory else {}
        ranked = sorted(devices, key=lambda device: -int(devices[device].highest.max()))
        self.devices_left_out = max(0, len(ranked) - _MOST_DEVICES)
        for device in ranked[:_MOST_DEVICES]:
            history, name = devices[device], device_name(device)
            grids = {"live": history.live.of(history.groups), "allocated": history.allocated.of(history.groups)}
            leaking = frozenset(self._site(leak.stack) for leak in leaks if device in leak.devices)
            self._charts.append(_Chart(name, history.groups.keys, grids, leaking))
        for each in times:
            if each.groups.keys:
                self._charts.append(_Chart(each.measure, each.groups.keys, {"time": each.grid.of(each.groups)}))

    def _likeness(self, number: int) -> tuple[object, ...]:
        """Returns a key that is equal for stacks that differ only in native frames that are not shown."""
        definitions = self._view.definitions
        stack = definitions.stacks[number]
        python = [frame for frame in stack.frames if definitions.frames[frame].origin not in NATIVE_ORIGINS]
        if self._view.sites.plumbing or not python:
            return (number,)
        return self._site(number), stack.ops, stack.node, stack.cut, *python

    def _site(self, stack: int) -> int:
        return int(self._view.sites.of_stack[stack]) if stack >= 0 else -stack - 2

    def _by_site(self, key: Key) -> Key:
        return -self._site(key[0]) - 2, key[1]

    def _path(self, stack: int) -> list[Frame]:
        """Returns the frames, outermost first."""
        if stack < 0:
            site = self._site(stack)
            return [_SMALLER, *filter(None, [None if site == _OTHER_SITES else self._view.sites.all[site]])]
        everything = self._view.sites.plumbing
        path = call_path(self._view, stack, native=everything)[::-1]
        path = [f for f in path if everything or f.origin != Origin.TORCH or f.name not in _MODULE_CALLS] or path
        half = _MOST_DEPTH // 2
        return path if len(path) <= _MOST_DEPTH else [*path[:half], _DEEPER, *path[-half:]]

    def _chart_json(self, chart: _Chart, most: int, frames: dict[Frame, int]) -> Json:
        """Keeps only the `most` important stacks. The others are merged, by site where that is named or leaks."""
        weights: Counter[int] = Counter()
        main = next(iter(chart.grids.values()))
        for (stack, _), weight in zip(chart.keys, main.max(axis=1) + main.mean(axis=1), strict=True):
            weights[self._site(stack)] += weight
        named = [site for site, weight in weights.most_common(_NAMED_SITES) if weight]
        kept, merged = set(np.argsort(-chart.importance)[:most].tolist()), dict[Key, list[int]]()
        for number, key in enumerate(chart.keys):
            if number not in kept:
                is_known = self._site(key[0]) in {*named, *chart.leaking}
                key = self._by_site(key) if is_known else (-_OTHER_SITES - 2, key[1])
            merged.setdefault(key, []).append(number)
        rows = [
            {
                "path": [frames.setdefault(frame, len(frames)) for frame in self._path(stack)],
                "site": named.index(site) if (site := self._site(stack)) in named else None,
                "category": Category(category).label,
                "leaks": site in chart.leaking,
                **{name: _runs(grid[numbers].sum(axis=0)) for name, grid in chart.grids.items()},
            }
            for (stack, category), numbers in merged.items()
        ]
        sites = [shown(text.place(self._view.sites.all[site])) for site in named]
        return {"name": chart.name, "sites": sites, "rows": rows}

    def _json(self, most: int) -> Json:
        frames: dict[Frame, int] = {}
        charts = [self._chart_json(chart, most, frames) for chart in self._charts]
        return {
            "devices": [each for each, chart in zip(charts, self._charts, strict=True) if "live" in chart.grids],
            "times": [each for each, chart in zip(charts, self._charts, strict=True) if "time" in chart.grids],
            "frames": [list(map(shown, (f.name or "[unknown]", location(f), f.source, f.origin))) for f in frames],
        }

    def json(self) -> Json:
        most = _MOST_STACKS // max(1, len(self._charts) // 2)
        while len(json.dumps(data := self._json(most), separators=(",", ":"))) > _BUDGET and most:
            most //= 2
        return data
