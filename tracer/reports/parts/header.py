"""Renders what every report says about its trace: what it covers, and what is missing from it."""

from collections.abc import Container, Iterable, Iterator

from tracer.analysis.leaks.post_mortem import Overview, PostMortem, find_overview
from tracer.analysis.replay.view import Selection, View
from tracer.model.definitions import Process
from tracer.model.devices import device_name
from tracer.model.losses import LOSSES, describe_losses, lost_events
from tracer.reports.parts import text
from tracer.reports.parts.gpus import identities_json, legend
from tracer.reports.parts.processes import ending_text, who_text
from tracer.reports.parts.refusals import diagnosis_json, refusal_lines
from tracer.reports.parts.shared import Json, site_json, site_with_source

_FAILURES_SHOWN = 3
_SITES_SHOWN, _MAX_SITES = 3, 100


def _unmatched_filters(view: View) -> Iterator[str]:
    selection, pids = view.selection, {process.pid for process in view.processes.values()}
    tids = {tid for _, tid in view.definitions.threads}
    yield from (f"--pid {pid} matches no process of the trace" for pid in selection.pids if pid not in pids)
    yield from (f"--tid {tid} matches no thread of the trace" for tid in selection.tids if tids and tid not in tids)
    if (selection.since_ns or 0) > view.trace.end_ns or (selection.until_ns or view.trace.end_ns) < view.trace.start_ns:
        yield "--since and --until leave nothing of the recording"


def warnings(view: View) -> Iterator[str]:
    """Tells what is missing from a trace. Ask after the analysis, which may come upon damage."""
    recording = view.definitions.recording
    if view.trace.damage:
        yield f"the trace is incomplete, as {view.trace.damage}; the packets before that are used"
    elif recording.stopped_by is None:
        yield "the recording is still running, or its recorder was killed; this is what it has written"
    if view.trace.has_unknown_codes:
        yield "a newer tensorsnoop wrote rows of kinds that this one passes over; upgrade to see them"
    if recording.device:
        yield f"only the memory of {recording.device} was recorded (--device)"
    if recording.ops_matching:
        yield f"only ops that match {recording.ops_matching} were timed, so their self time includes that of others"
    yield from describe_losses(recording.losses)
    if lost_events(recording.losses):
        yield "record with a larger --buffer-size to lose fewer events"
    yield from recording.warnings
    yield from _unmatched_filters(view)


def idle_lines(view: View) -> Iterator[str]:
    """Stands in for the tables of a recording in which nothing happened."""
    if view.selection != Selection():
        yield from ("", "Nothing happened in the part of the recording that the filters leave.")
        return
    if device := view.definitions.recording.device:
        yield from ("", f"Nothing was allocated on {device}. To see the other devices, record without --device.")
        return
    pid = view.definitions.recording.root_pid
    yield from ("", "The recording has no activity: the job was idle or stuck.")
    yield f"To see what each thread waits for, run: tensorsnoop stacks -p {pid}"


def pointer_to(notes: list[str], is_estimate: bool) -> str:
    count = sum(each.startswith("# warning") for each in notes)
    what = ["estimates"] if is_estimate else []
    what += [text.counted(count, "warning")] if count else []
    return f"; {' and '.join(what)} (see below)" if what else ""


class Header:
    """Gives what every report says around its result: the title, how the job ended, and what is estimated or missing.

    Make it after the analysis, which may come upon damage.
    """

    def __init__(self, view: View, overview: Overview | None = None, explains_refusals: bool = True) -> None:
        self._view, self._recording = view, view.definitions.recording
        self._overview = overview = overview or find_overview(view)
        self._explains_refusals = explains_refusals
        self._failures = overview.failures[["process", "time_ns", "bytes", "device", "stack"]].tolist()

    def _failures_json(self) -> list[Json]:
        view, overview = self._view, self._overview
        examined = {(int(e.refusal["process"]), e.time_ns): e for e in overview.examined if e.refusal is not None}
        return [
            {"time_ns": time_ns, "pid": view.processes[process].pid, "device": device_name(device), "bytes": size}
            | site_json(view, stack)
            | {"survived": (process, time_ns) not in overview.fatal}
            | {"diagnosis": self._state_json(each) if (each := examined.get((process, time_ns))) else None}
            for process, time_ns, size, device, stack in self._failures
        ]

    def _gaps(self) -> list[Json]:
        return [
            {"pid": process.pid, "start_ns": process.gap_start_ns, "end_ns": process.attached_ns}
            | {"ops_end_ns": process.ops_attached_ns}
            for process in self._view.processes.values()
            if process.gap_start_ns is not None
        ]

    def json(self) -> Json:
        view = self._view
        return {
            "start_ns": view.start_ns,
            "end_ns": view.end_ns,
            "pids": sorted({process.pid for process in view.processes.values()}),
            "lost_events": lost_events(self._recording.losses),
            "losses": dict.fromkeys(LOSSES, 0) | self._recording.losses,
            "gaps": self._gaps(),
            "gpus": identities_json(view),
            "out_of_memory": self._failures_json(),
            "post_mortems": list(map(self._post_mortem_json, self._overview.post_mortems)),
            "estimate": view.is_estimate,
            "sample_bytes": self._recording.sample_bytes or None,
            "budget": self._budget_json(),
            "complete": self._recording.stopped_by is not None and not view.trace.damage,
            "warnings": list(warnings(self._view)),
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

    def _state_json(self, each: PostMortem) -> Json:
        sites = [
            site_json(self._view, share.stack)
            | {"device": share.key["device"], "bytes": share.bytes, "count": share.count}
            for share in each.live[:_MAX_SITES]
        ]
        live = {"bytes": sum(share.bytes for share in each.live), "estimate": self._view.is_estimate, "sites": sites}
        return live | (diagnosis_json(self._view, each.diagnosis) if each.diagnosis else {})

    def _post_mortem_json(self, each: PostMortem) -> Json:
        process, cause = each.process, each.process.ending if each.refusal is None else "out_of_memory"
        death = {"pid": process.pid, "time_ns": each.time_ns, "cause": cause, "status": process.status}
        return death | self._state_json(each)

    def _post_mortem_lines(self, each: PostMortem) -> Iterator[str]:
        total, who = sum(share.bytes for share in each.live), who_text([each.process])
        when = f"{who} {ending_text(each.process)}, with"
        if each.refusal is not None:
            event = "ran out of memory" if each.is_fatal else "was refused"
            when = f"when it {event} on {device_name(int(each.refusal['device']))}, {who} had"
        size = ("an estimated " if self._view.is_estimate else "") + text.size(total)
        yield f"# {when} {size} live{'' if self._view.has_heap else ' in tensors'}{':' if total else ''}"
        for share in each.live[:_SITES_SHOWN]:
            place = site_with_source(self._view.sites, share.stack)
            yield f"# {text.size(share.bytes):>12} on {share.key['device']}  {place}"

    def _refusal_lines(self) -> Iterator[str]:
        view, overview = self._view, self._overview
        explained = [each for each in overview.examined if each.diagnosis]
        if self._explains_refusals:
            yield from (f"# {line}" for each in explained for line in refusal_lines(view, each))
        times = {each.time_ns for each in explained}
        listed = [each for each in self._failures if each[1] not in times][:_FAILURES_SHOWN]
        for process, time_ns, size, device, stack in listed:
            frame = view.sites.frame(stack)
            where = f" at {text.short_path(frame.file)}:{frame.line}" if frame and frame.file else ""
            fate = "" if (process, time_ns) in overview.fatal else ", which the process survived"
            yield f"# out of memory: {text.size(size)} refused on {device_name(device)}{where}{fate}"
        if (more := overview.failure_count - len(listed) - len(explained)) > 0:
            yield f"# out of memory {more:,} more times; `script` lists them"

    def _estimate_lines(self) -> Iterator[str]:
        if self._recording.sample_bytes:
            yield f"# estimates, from one sample in {text.size(self._recording.sample_bytes)}; ± is a 95% interval"
        if self._view.has_heap:
            yield "# python, malloc and mmap count only the memory that lasted, and malloc's figures are estimates"
        if late_ns := self._view.late_heap_ns:
            since = text.duration(late_ns - self._view.trace.start_ns)
            yield f"# the heap was followed only from {since} on, so its lines may have grown before that too"
        if budget := self._budget_json():
            cost = f"budget {100 * budget['limit']:g}%, estimated overhead {budget['overhead']:.2%}"
            cost += " besides the clock's samples" if self._recording.cpu_hertz else ""
            if self._view.has_gaps:
                yield f"# estimates, from windows that saw {100 * budget['coverage']:.2g}% of the work; {cost}"
                yield "# peaks and lifetimes are only those that fit in a window"
            else:
                yield f"# {cost}; the probes never had to detach"

    def title(self) -> str:
        view, selection = self._view, self._view.selection
        pids = {process.pid for process in view.processes.values()}
        who = f"process {min(pids)}" if len(pids) == 1 else text.counted(len(pids), "process", "processes")
        filters = [f"device {name}" for name in selection.devices] + [f"thread {tid}" for tid in selection.tids]
        lost = text.counted(lost_events(self._recording.losses), "lost event")
        return f"{view.trace.path}: {text.duration(view.end_ns - view.start_ns)} of {', '.join([who, *filters, lost])}"

    def exits(self, told: Container[Process] = ()) -> Iterator[str]:
        """Tells how the first process ended, and which others the OOM killer took."""
        for process in self._view.processes.values():
            notable = process.pid == self._recording.root_pid or process.ending == "oom_kill"
            if notable and process not in told and (ending := ending_text(process)):
                yield f"# process {process.pid} {ending}"

    def endings(self) -> Iterator[str]:
        """Tells of deaths and refused allocations, which matter more than any report's own result."""
        examined = self._overview.examined
        told = [each.process for each in examined if each.refusal is None or (each.diagnosis and each.is_fatal)]
        yield from (*self.exits(told), *self._refusal_lines())
        for each in examined:
            if not (each.diagnosis or each.went_on):
                yield from self._post_mortem_lines(each)

    def notes(self) -> Iterator[str]:
        """Tells what is estimated or missing."""
        yield from (f"# {line}" for line in legend(self._view))
        yield from self._estimate_lines()
        if gaps := self._gaps():
            longest = max(max(gap["end_ns"], gap["ops_end_ns"] or 0) - gap["start_ns"] for gap in gaps)
            late = text.counted(len(gaps), "process", "processes")
            yield f"# gap: {late} had torch for up to {text.duration(longest)} before all probes were live"
        for warning in warnings(self._view):
            yield f"# warning: {warning}"

    def lines(self) -> Iterator[str]:
        """Gives all of it at once, for output that is a stream."""
        yield from (f"# {self.title()}", *self.endings(), *self.notes())

    def around(self, body: Iterable[str]) -> Iterator[str]:
        """Makes a whole report. The notes follow its result, and its first line says that there are some."""
        notes = list(self.notes())
        yield f"# {self.title()}{pointer_to(notes, self._view.is_estimate)}"
        yield from self.endings()
        yield from body
        if notes:
            yield from ("", *notes)
