"""What every report says about its trace: what it covers, and what is missing from it."""

import dataclasses
from collections.abc import Iterator
from typing import Any

from tracer.analysis.attribution.sites import Sites
from tracer.analysis.overview import PostMortem, find_post_mortems
from tracer.analysis.replay.estimates import Interval
from tracer.analysis.replay.view import View
from tracer.model.definitions import NATIVE_ORIGINS, Frame
from tracer.model.devices import device_name
from tracer.model.losses import LOSSES, describe_losses, lost_events
from tracer.model.schema import LAYOUTS
from tracer.model.tables import Table, empty, join
from tracer.reports.parts import text
from tracer.reports.parts.processes import ending_text, who_text

Json = dict[str, Any]
_MAX_FAILURES = 100
_FAILURES_SHOWN = 3
_SITES_SHOWN, _MAX_SITES = 3, 100


def frame_json(frame: Frame | None) -> Json:
    if frame is None:
        return {"name": None, "file": None, "line": None}
    place = {"name": frame.name, "file": frame.file, "line": frame.line}
    if frame.origin in NATIVE_ORIGINS:
        return place | {
            "language": "native",
            "library": frame.library,
            "address": frame.address,
            "inlined": frame.is_inlined,
        }
    return place | {"language": "python"}


def site_json(view: View, stack: int) -> Json:
    frame, caller, ops = view.sites.frame(stack), view.sites.caller(stack), view.definitions.stacks[stack].ops
    return frame_json(frame) | {
        "source": frame.source if frame else None,
        "ops": None if ops is None else list(ops),
        "node": view.definitions.stacks[stack].node,
        "caller": frame_json(caller) if caller else None,
    }


def site_text(sites: Sites, stack: int) -> str:
    caller = sites.caller(stack)
    return text.place(sites.frame(stack)) + (f" <- {text.place(caller)}" if caller else "")


def margin(estimate: int, interval: Interval | None) -> str:
    """To follow a size. It is the wider side of the interval."""
    if not interval or not estimate:
        return ""
    return f" ±{(interval[1] - estimate) / estimate:.0%}" if interval[1] < 10 * estimate else " ±?"


class Context:
    """Make it after the analysis, which may come upon damage."""

    def __init__(self, view: View) -> None:
        self._view = view
        self._recording = view.definitions.recording
        self._failures: list[Json] = []
        self._failure_count = 0
        latest = empty(LAYOUTS["out_of_memory"])
        for failures in view.rows("out_of_memory", "time_ns"):
            self._note_failures(failures)
            latest = join([latest, failures], LAYOUTS["out_of_memory"])[-_MAX_FAILURES:]
        self._post_mortems = find_post_mortems(view, latest)

    def _note_failures(self, failures: Table) -> None:
        self._failure_count += len(failures)
        for row in failures[: _MAX_FAILURES - len(self._failures)]:
            self._failures.append(
                {
                    "time_ns": int(row["time_ns"]),
                    "pid": self._view.definitions.processes[int(row["process"])].pid,
                    "device": device_name(int(row["device"])),
                    "bytes": int(row["bytes"]),
                    **site_json(self._view, int(row["stack"])),
                }
            )

    def _gaps(self) -> list[Json]:
        return [
            {"pid": process.pid, "start_ns": process.gap_start_ns, "end_ns": process.attached_ns}
            | {"ops_end_ns": process.ops_attached_ns}
            for process in self._view.processes.values()
            if process.gap_start_ns is not None
        ]

    def warnings(self) -> Iterator[str]:
        if self._view.trace.damage:
            yield f"the trace is incomplete, as {self._view.trace.damage}; the sections before that are used"
        elif self._recording.stopped_by is None:
            yield "the recording is still running, or its recorder was killed; this is what it has written"
        if self._view.trace.has_unknown_codes:
            yield "a newer tensorsnoop wrote rows of kinds that this one passes over; upgrade to see them"
        yield from describe_losses(self._recording.losses)
        if lost_events(self._recording.losses):
            yield "record with a larger --buffer-size to lose fewer events"
        yield from self._recording.warnings

    def json(self) -> Json:
        view = self._view
        return {
            "start_ns": view.start_ns,
            "end_ns": view.end_ns,
            "pids": sorted({process.pid for process in view.processes.values()}),
            "lost_events": lost_events(self._recording.losses),
            "losses": dict.fromkeys(LOSSES, 0) | self._recording.losses,
            "gaps": self._gaps(),
            "out_of_memory": self._failures,
            "post_mortems": list(map(self._post_mortem_json, self._post_mortems)),
            "estimate": view.is_estimate,
            "sample_bytes": self._recording.sample_bytes or None,
            "budget": self._budget_json(),
            "complete": self._recording.stopped_by is not None and not view.trace.damage,
            "warnings": list(self.warnings()),
        }

    def _budget_json(self) -> Json | None:
        processes = [
            {"pid": self._view.processes[number].pid, "coverage": each.share, "overhead": each.overhead}
            | {"windows": len(each.opened_ns), "hits": each.hits, "cost_ns": each.cost_ns}
            for number, each in self._view.coverage.items()
        ]
        if not processes:
            return None
        # A process that lived for a moment may have spent only the credit that each starts with.
        longest = max(each.end_ns - each.start_ns for each in self._view.coverage.values())
        lasting = [each for each in self._view.coverage.values() if 2 * (each.end_ns - each.start_ns) >= longest]
        worst = {"coverage": min(each.share for each in lasting), "overhead": max(each.overhead for each in lasting)}
        return {"limit": self._recording.budget, **worst, "processes": processes}

    def _post_mortem_json(self, each: PostMortem) -> Json:
        process = each.process
        sites = [
            site_json(self._view, share.stack)
            | {"device": share.key["device"], "bytes": share.bytes, "count": share.count}
            for share in each.live[:_MAX_SITES]
        ]
        cause = process.ending if each.refused_device is None else "out_of_memory"
        return {"pid": process.pid, "time_ns": each.time_ns, "cause": cause, "status": process.status} | {
            "bytes": sum(share.bytes for share in each.live),
            "estimate": self._view.is_estimate,
            "sites": sites,
        }

    def _post_mortem_lines(self, each: PostMortem) -> Iterator[str]:
        total, who = sum(share.bytes for share in each.live), who_text([each.process])
        when = f"{who} {ending_text(each.process)}, with"
        if each.refused_device is not None:
            when = f"when it ran out of memory on {device_name(each.refused_device)}, {who} had"
        size = ("an estimated " if self._view.is_estimate else "") + text.size(total)
        yield f"# {when} {size} live in tensors{':' if total else ''}"
        for share in each.live[:_SITES_SHOWN]:
            frame = self._view.sites.frame(share.stack)
            place = site_text(self._view.sites, share.stack) + (f": {frame.source}" if frame and frame.source else "")
            yield f"# {text.size(share.bytes):>12} on {share.key['device']}  {place}"

    def _estimate_lines(self) -> Iterator[str]:
        if self._recording.sample_bytes:
            yield f"# estimates, from one sample in {text.size(self._recording.sample_bytes)}; ± is a 95% interval"
        if budget := self._budget_json():
            cost = f"budget {100 * budget['limit']:g}%, estimated overhead {budget['overhead']:.2%}"
            if self._view.has_gaps:
                yield f"# estimates, from windows that saw {100 * budget['coverage']:.2g}% of the work; {cost}"
                yield "# peaks and lifetimes are only those that fit in a window"
            else:
                yield f"# {cost}; the probes never had to detach"

    def processes_json(self) -> list[Json]:
        return [dataclasses.asdict(process) for process in self._view.processes.values()]

    def lines(self) -> Iterator[str]:
        view, selection = self._view, self._view.selection
        pids = {process.pid for process in view.processes.values()}
        who = f"process {min(pids)}" if len(pids) == 1 else text.counted(len(pids), "process", "processes")
        filters = [f"device {name}" for name in selection.devices] + [f"thread {tid}" for tid in selection.tids]
        lost = text.counted(lost_events(self._recording.losses), "lost event")
        yield f"# {view.trace.path}: {text.duration(view.end_ns - view.start_ns)} of {', '.join([who, *filters, lost])}"
        examined = [each.process for each in self._post_mortems if each.refused_device is None]
        for process in view.processes.values():
            notable = process.pid == self._recording.root_pid or process.ending == "oom_kill"
            if notable and process not in examined and (ending := ending_text(process)):
                yield f"# process {process.pid} {ending}"
        for failure in self._failures[:_FAILURES_SHOWN]:
            where = f" at {text.short_path(failure['file'])}:{failure['line']}" if failure["file"] else ""
            yield f"# out of memory: {text.size(failure['bytes'])} refused on {failure['device']}{where}"
        if self._failure_count > _FAILURES_SHOWN:
            yield f"# out of memory {self._failure_count - _FAILURES_SHOWN:,} more times; `script` lists them"
        for each in self._post_mortems:
            yield from self._post_mortem_lines(each)
        yield from self._estimate_lines()
        if gaps := self._gaps():
            longest = max(max(gap["end_ns"], gap["ops_end_ns"] or 0) - gap["start_ns"] for gap in gaps)
            late = text.counted(len(gaps), "process", "processes")
            yield f"# gap: {late} had torch for up to {text.duration(longest)} before all probes were live"
        for warning in self.warnings():
            yield f"# warning: {warning}"
