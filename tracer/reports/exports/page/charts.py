"""Prepares the data of the timeline and the flame graph, cut down to a size that does not depend on the trace."""

import functools
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from tracer.analysis.leaks.leak import Leak
from tracer.analysis.memory.history import MemoryHistory, TimeHistory
from tracer.analysis.memory.stack_sums import Measure
from tracer.analysis.replay.grouping import Key
from tracer.analysis.replay.scan import Analysis
from tracer.analysis.replay.view import View
from tracer.model.codes import Category, Domain
from tracer.model.definitions import NATIVE_ORIGINS, Frame, Origin
from tracer.model.devices import device_name
from tracer.model.tables import Integers
from tracer.reports.exports.page.wording import place, shown
from tracer.reports.parts.call_paths import call_path
from tracer.reports.parts.shared import Json

_MOST_DEPTH = 80
_MOST_DEVICES = 16
_MOST_LEAKING_STACKS = 10
_NAMED_SITES = 9
_OTHER_SITES = -1
# Every call of a module has these two, which double a graph's height.
_MODULE_CALLS = ("_call_impl", "_wrapped_call_impl")
_SMALLER = Frame("[smaller stacks]", None, None, Origin.UNKNOWN)
_DEEPER = Frame("[more frames]", None, None, Origin.UNKNOWN)


def _merged_stack(site: int) -> int:
    """Returns a negative number that stands for all the stacks of a site, or of _OTHER_SITES."""
    return -site - 2


class Paths:
    """Numbers the frames that the charts use. A negative stack number comes from `_merged_stack`."""

    def __init__(self, view: View) -> None:
        self._view = view
        self.frames: dict[Frame, int] = {}
        first: dict[tuple[object, ...], int] = {}
        stacks = range(len(view.definitions.stacks))
        # For each stack, the first one that is drawn the same.
        self.alike = np.array([first.setdefault(self._likeness(n), n) for n in stacks], np.int64)

    def _likeness(self, number: int) -> tuple[object, ...]:
        """Returns a key that is equal for stacks that differ only in native frames that are not shown."""
        definitions = self._view.definitions
        stack = definitions.stacks[number]
        python = [frame for frame in stack.frames if definitions.frames[frame].origin not in NATIVE_ORIGINS]
        if self._view.sites.plumbing or not python:
            return (number,)
        return self.site(number), stack.ops, stack.node, stack.cut, *python

    def site(self, stack: int) -> int:
        """Returns the site of a stack, which may be a merged one."""
        return int(self._view.sites.of_stack[stack]) if stack >= 0 else -stack - 2

    def by_site(self, key: Key) -> Key:
        """Replaces the stack in a group's key by the merged stack of its site."""
        return _merged_stack(self.site(key[0])), *key[1:]

    def _frames(self, stack: int) -> list[Frame]:
        if stack < 0:
            site = self.site(stack)
            frame = None if site == _OTHER_SITES else self._view.sites.all[site]
            return [_SMALLER, frame] if frame else [_SMALLER]
        everything = self._view.sites.plumbing
        path = call_path(self._view, stack, native=everything)[::-1]
        path = [f for f in path if everything or f.origin != Origin.TORCH or f.name not in _MODULE_CALLS] or path
        half = _MOST_DEPTH // 2
        return path if len(path) <= _MOST_DEPTH else [*path[:half], _DEEPER, *path[-half:]]

    def of(self, stack: int) -> list[int]:
        """Returns the numbers of the frames, outermost first."""
        return [self.frames.setdefault(frame, len(self.frames)) for frame in self._frames(stack)]

    def frames_json(self) -> list[list[str | None]]:
        return [[place(frame), shown(frame.source), shown(frame.origin)] for frame in self.frames]

    def leaked_json(self, leaks: Sequence[Leak]) -> list[tuple[list[int], int]]:
        """Shares each leak's live bytes among its stacks, so that they add up to those of the table of leaks."""
        rows = []
        for leak in leaks:
            whole, largest = leak.bytes_by_stack.total() or 1, leak.bytes_by_stack.most_common(_MOST_LEAKING_STACKS)
            sizes = Counter({stack: int(leak.live_bytes * size // whole) for stack, size in largest})
            has_more = len(leak.bytes_by_stack) > len(largest)
            rest = _merged_stack(self.site(leak.stack)) if has_more else leak.stack
            sizes[rest] += leak.live_bytes - sizes.total()
            rows += [(self.of(stack), size) for stack, size in sizes.items() if size]
        return rows


@dataclass
class _Chart:
    """A chart shows a device's memory or a kind of time."""

    name: str
    keys: list[Key]
    grids: dict[str, Integers]

    @functools.cached_property
    def importance(self) -> np.ndarray[tuple[int], np.dtype[np.float64]]:
        """Returns, for each group, its largest share of any measure."""
        sums = [grid.sum(axis=1, dtype=float) for grid in self.grids.values()]
        if "live" in self.grids:
            sums.append(self.grids["live"][:, self.grids["live"].sum(axis=0).argmax()].astype(float))
        return np.max([each / max(1.0, each.sum()) for each in sums], axis=0)


def _runs(values: Integers) -> list[int]:
    """Run-length encodes values, as a flat list of each run's length and value."""
    starts = np.flatnonzero(np.diff(values, prepend=values[0] - 1))
    return np.stack([np.diff(starts, append=len(values)), values[starts]], axis=1).ravel().tolist()


class Charts:
    """Holds the charts of one view. Its `analyses` must have been given a pass over the trace before it is asked."""

    def __init__(self, view: View, paths: Paths, failures_ns: Mapping[int, int]) -> None:
        """`failures_ns` has the moment of a failure on each device that had one."""
        self._view, self._paths = view, paths
        self._memory = MemoryHistory(view, paths.alike, paths.by_site, failures_ns)
        self._times = [TimeHistory(view, each, paths.alike, paths.by_site) for each in (Measure.CPU, Measure.OPS)]
        self.analyses: list[Analysis] = [self._memory, *self._times]

    @functools.cached_property
    def _ranked_devices(self) -> list[int]:
        devices = self._memory.devices if self._view.definitions.recording.memory else {}
        return sorted(devices, key=lambda device: -int(devices[device].highest.max()))

    @property
    def devices(self) -> list[int]:
        return self._ranked_devices[:_MOST_DEVICES]

    @property
    def devices_left_out(self) -> int:
        return len(self._ranked_devices) - len(self.devices)

    @functools.cached_property
    def all(self) -> list[_Chart]:
        charts = []
        for device in self.devices:
            history = self._memory.devices[device]
            grids = {"live": history.live, "allocated": history.allocated, "failure": history.at_failure}
            values = {name: grid.of(history.groups) for name, grid in grids.items() if grid}
            charts.append(_Chart(device_name(device), history.groups.keys, values))
        timed = (each for each in self._times if each.groups.keys)
        return charts + [_Chart(each.measure, each.groups.keys, {"time": each.grid.of(each.groups)}) for each in timed]

    def _chart_json(self, chart: _Chart, most: int) -> Json:
        """Keeps only the `most` important stacks. The others are merged, by site where that is named."""
        paths, weights = self._paths, Counter[int]()
        main = next(iter(chart.grids.values()))
        for key, weight in zip(chart.keys, main.max(axis=1) + main.mean(axis=1), strict=True):
            weights[paths.site(key[0])] += weight
        named = [site for site, weight in weights.most_common(_NAMED_SITES) if weight]
        kept = set(np.argsort(-chart.importance)[:most].tolist())
        merged: dict[Key, list[int]] = {}
        for number, key in enumerate(chart.keys):
            if number not in kept:
                key = paths.by_site(key) if paths.site(key[0]) in named else (_merged_stack(_OTHER_SITES), *key[1:])
            merged.setdefault(key, []).append(number)
        rows = [
            {
                "path": paths.of(stack),
                "site": named.index(site) if (site := paths.site(stack)) in named else None,
                **({"category": Category(kinds[0]).label, "domain": Domain(kinds[1]).name.lower()} if kinds else {}),
                **{name: _runs(grid[numbers].sum(axis=0)) for name, grid in chart.grids.items()},
            }
            for (stack, *kinds), numbers in merged.items()
        ]
        return {"name": chart.name, "sites": [place(self._view.sites.all[site]) for site in named], "rows": rows}

    def json(self, most: int) -> Json:
        return {
            "devices": [self._chart_json(each, most) for each in self.all if "live" in each.grids],
            "times": [self._chart_json(each, most) for each in self.all if "time" in each.grids],
        }
