"""Lists the text that rows refer to by number. Each method gives the rows of the lookup of its name."""

import dataclasses
import functools
import json
from collections.abc import Iterator

from tracer.analysis.attribution.sites import Phase
from tracer.analysis.replay.view import View
from tracer.model.definitions import Frame
from tracer.model.devices import device_name
from tracer.model.losses import lost_events
from tracer.reports.parts.call_paths import location
from tracer.reports.parts.provenance import caveats, epoch_offset_ns
from tracer.reports.parts.shared import Json, frame_json


class Lookups:
    def __init__(self, view: View) -> None:
        self._view = view
        self._definitions = view.definitions
        # Both grow as rows are loaded.
        self.used_names: set[int] = set()
        self.used_devices: set[int] = set()

    def processes(self) -> Iterator[Json]:
        for number, process in self._view.processes.items():
            host = process.host or self._definitions.recording.host or None
            yield dataclasses.asdict(process) | {"process_id": number, "host": host}

    def stacks(self) -> Iterator[Json]:
        sites = self._view.sites
        for number, stack in enumerate(self._definitions.stacks):
            row: Json = {"stack_id": number, "op": stack.ops[0] if stack.ops else None, "ops": stack.ops}
            row |= {
                "node": stack.node,
                "phase": Phase(sites.phases[number]).label,
                "cut": stack.cut,
                "type": stack.type,
            }
            if frame := sites.frame(number):
                row |= {"site": location(frame) or frame.name, "file": frame.file, "line": frame.line}
                row |= {"function": frame.name, "source": frame.source}
            yield row

    @functools.cached_property
    def _numbered_frames(self) -> tuple[dict[Frame, int], list[list[int]]]:
        numbers: dict[Frame, int] = {}
        stacks = map(self._view.sites.frames, range(len(self._definitions.stacks)))
        return numbers, [[numbers.setdefault(frame, len(numbers)) for frame in frames] for frames in stacks]

    def paths(self) -> Iterator[Json]:
        return ({"stack_id": number, "frames": path} for number, path in enumerate(self._numbered_frames[1]))

    def frames(self) -> Iterator[Json]:
        for frame, number in self._numbered_frames[0].items():
            yield frame_json(frame) | {"frame": number, "function": frame.name, "inlined": frame.is_inlined}

    def op_names(self) -> Iterator[Json]:
        for number, stack in enumerate(self._definitions.stacks):
            *outer, name = stack.ops or ("[unknown]",)
            yield {"stack_id": number, "name": name, "depth": len(outer)}

    def signatures(self) -> Iterator[Json]:
        for number, each in enumerate(self._definitions.signatures):
            if each:
                yield {"signature": number, "shapes": json.dumps(each.shapes()), "dtypes": json.dumps(each.dtypes())}

    def names(self) -> Iterator[Json]:
        return ({"number": number, "text": self._view.labels.text(number)} for number in self.used_names)

    def devices(self) -> Iterator[Json]:
        return ({"device": device, "name": device_name(device)} for device in self.used_devices)

    def recordings(self) -> Iterator[Json]:
        view, recording = self._view, self._definitions.recording
        yield {
            "host": recording.host or None,
            "kernel": recording.kernel or None,
            "start_ns": view.start_ns,
            "end_ns": view.end_ns,
            "epoch_offset_ns": epoch_offset_ns(view),
            "lost_events": lost_events(recording.losses),
            "estimate": view.is_estimate,
            "warnings": caveats(view),
        }
