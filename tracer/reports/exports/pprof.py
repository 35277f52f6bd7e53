"""Writes pprof's gzipped protobuf: a heap profile as Go writes one, or a profile of time."""

import gzip
import time
from collections.abc import Iterator, Mapping, Sequence

from tracer.analysis.attribution.sites import Sites
from tracer.analysis.memory.stack_sums import Measure, sample_period_ns, stack_sums
from tracer.analysis.replay.view import View
from tracer.model.definitions import Frame
from tracer.model.devices import device_name
from tracer.reports.exports.pprof_schema import profile_class
from tracer.reports.parts.call_paths import NO_FRAMES, call_path
from tracer.reports.parts.provenance import caveats, epoch_offset_ns
from tracer.reports.parts.text import clean

_ValueType = tuple[str, str]  # A name and a unit.
_HEAP = (("alloc_objects", "count"), ("alloc_space", "bytes"), ("inuse_objects", "count"), ("inuse_space", "bytes"))
_SPACE = ("space", "bytes")
_TIMES = {
    Measure.CPU: (("samples", "count"), ("cpu", "nanoseconds")),
    Measure.OPS: (("calls", "count"), ("self_time", "nanoseconds")),
    Measure.WALL: (("spans", "count"), ("wall", "nanoseconds")),
}


def _int64(value: int) -> int:
    return max(-(1 << 63), min(int(value), (1 << 63) - 1))


class _Profile:
    def __init__(self, types: Sequence[_ValueType], period_type: _ValueType, period: int) -> None:
        self._message = message = profile_class()(period=_int64(period))
        self._strings = {"": 0}
        self._functions: dict[tuple[int, int], int] = {}
        self._locations: dict[Frame, int] = {}
        for name, unit in types:
            message.sample_type.add(type=self._string(name), unit=self._string(unit))
        message.period_type.type, message.period_type.unit = map(self._string, period_type)
        # It says that all is symbolized, or pprof would look for the program's files.
        resolved = dict.fromkeys(("has_functions", "has_filenames", "has_line_numbers", "has_inline_frames"), True)
        message.mapping.add(id=1, filename=self._string("tensorsnoop"), **resolved)

    def _string(self, text: str) -> int:
        return self._strings.setdefault(clean(text), len(self._strings))

    def _location(self, frame: Frame) -> int:
        if frame not in self._locations:
            function = self._string(frame.name or "[unknown]"), self._string(frame.file or frame.library or "")
            if function not in self._functions:
                self._functions[function] = len(self._functions) + 1
                # With a system name, pprof would take `<module>` for template arguments and drop it.
                self._message.function.add(id=len(self._functions), name=function[0], filename=function[1])
            self._locations[frame] = len(self._locations) + 1
            location = self._message.location.add(id=len(self._locations), mapping_id=1)
            location.line.add(function_id=self._functions[function], line=_int64(frame.line or 0))
        return self._locations[frame]

    def add(self, path: Sequence[Frame], values: Sequence[int], **labels: str) -> None:
        sample = self._message.sample.add(location_id=map(self._location, path), value=map(_int64, values))
        for key, value in labels.items():
            sample.label.add(key=self._string(key), str=self._string(value))

    def finish(self, start_ns: int, duration_ns: int, shown: str, comments: Sequence[str] = ()) -> bytes:
        """Returns the gzipped profile. `start_ns` is since the epoch, and viewers open at the sample type `shown`."""
        message = self._message
        message.time_nanos, message.duration_nanos = _int64(start_ns), _int64(duration_ns)
        message.default_sample_type = self._string(shown)
        message.comment.extend(map(self._string, comments))
        message.string_table.extend(self._strings)
        return gzip.compress(message.SerializeToString(), 6, mtime=0)


def _memory_labels(sites: Sites, stack: int, device: int) -> dict[str, str]:
    domain = sites.heap_domain(stack)
    return {"device": device_name(device)} | ({"domain": domain.name.lower()} if domain else {})


def heap_profile(sites: Sites, sums: Mapping[tuple[int, int], Sequence[int]], period: int, duration_ns: int) -> bytes:
    """Returns a heap profile of the `duration_ns` up to now.

    `sums` maps a stack and a device to the four values of _HEAP, already scaled for sampling.
    """
    profile = _Profile(_HEAP, _SPACE, max(1, period))
    for (stack, device), values in sums.items():
        if any(values):
            profile.add(sites.frames(stack) or [NO_FRAMES], values, **_memory_labels(sites, stack, device))
    return profile.finish(time.time_ns() - duration_ns, duration_ns, "inuse_space")


def pprof(view: View, measure: Measure) -> Iterator[bytes]:
    recording, processes = view.definitions.recording, view.definitions.processes
    if measure.is_time:
        types = _TIMES[measure]
        time_type = types[1]
        profile = _Profile(types, time_type, sample_period_ns(view) if measure is Measure.CPU else 1)
        shown = time_type[0]
        for (stack, process), values in stack_sums(view, measure)[0].items():
            profile.add(call_path(view, stack), values, pid=str(processes[process].pid))
    else:
        profile = _Profile(_HEAP, _SPACE, max(1, recording.sample_bytes))
        shown = "inuse_space" if measure is Measure.LIVE else "alloc_space"
        allocated, live = stack_sums(view, Measure.ALLOCATED, Measure.LIVE)
        for key in sorted(allocated.keys() | live.keys()):
            stack, process, device = key
            both = (*allocated.get(key, (0, 0)), *live.get(key, (0, 0)))
            labels = _memory_labels(view.sites, stack, device)
            profile.add(call_path(view, stack), both, pid=str(processes[process].pid), **labels)
    yield profile.finish(view.start_ns + epoch_offset_ns(view), view.end_ns - view.start_ns, shown, caveats(view))
