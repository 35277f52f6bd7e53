"""`leaks` shows the lines whose live bytes keep growing."""

from collections.abc import Iterator

from tracer.analysis.leaks.find import Leaks
from tracer.analysis.leaks.leak import Leak, LeakKind
from tracer.analysis.replay.view import View
from tracer.model.definitions import Holding
from tracer.model.devices import device_name
from tracer.reports.parts import text
from tracer.reports.parts.header import Header
from tracer.reports.parts.holders import advice, describe
from tracer.reports.parts.objects import objects_json, objects_lines
from tracer.reports.parts.processes import who_text
from tracer.reports.parts.shared import Json, frame_json, site_json
from tracer.reports.parts.verdict import verdict_json, verdict_lines

_KINDS = {
    LeakKind.NEVER_FREED: "never freed",
    LeakKind.FREED_LATE: "freed late, in bulk",
    LeakKind.GROWING_BUFFER: "a growing buffer: each block is freed, and the next is larger",
    LeakKind.LEVELLED_OFF: "levelled off: it grew for most of the recording and then stopped, as a cache does",
}
_CALLERS_SHOWN = 3
_HOLDERS_SHOWN = 3


def _holder_json(holder: Holding) -> Json:
    return {name: getattr(holder, name) for name in ("path", "kind", "bytes", "count", "viewed_bytes")}


def _interval(leak: Leak) -> list[int] | None:
    if leak.margin is None:
        return None
    return [round(leak.bytes_per_second * factor) for factor in (max(0, 1 - leak.margin), 1 + leak.margin)]


class LeaksReport:
    def __init__(self, view: View, found: Leaks, limit: int) -> None:
        self._view, self._sites, self._found, self._leaks, self._limit = view, view.sites, found, found.sites, limit
        self._header = Header(view, found.overview)

    def excess(self, allowed: int) -> str | None:
        """Tells what has leaked, if that is more than is allowed. Objects that own no bytes exceed only 0."""
        size, count = self._found.leaked_bytes, self._found.leaked_objects
        if size > allowed:
            return f"{text.size(size)} leaked, which is over {text.size(allowed)}"
        return f"{text.counted(count, 'tensor object')} leaked" if count and not allowed else None

    def json(self) -> Json:
        has_holders = self._view.definitions.recording.holders
        sites = [
            site_json(self._view, leak.stack)
            | {
                "kind": leak.kind,
                "live_bytes": leak.live_bytes,
                "live_blocks": leak.live_blocks,
                "bytes_per_second": round(leak.bytes_per_second),
                "bytes_per_second_interval": _interval(leak),
                "device": device_name(leak.device),
                "pids": leak.pids,
                "burst_bytes": leak.burst_bytes,
                "holders": list(map(_holder_json, leak.holders())) if has_holders else None,
                "callers": [frame_json(frame) for frame in self._sites.callers(leak.stack)],
            }
            for leak in self._leaks
        ]
        extra = objects_json(self._view, self._found.objects) | verdict_json(self._found.verdict)
        return {"sites": sites, **extra, "older_frees": self._found.older_frees, **self._header.json()}

    def lines(self) -> Iterator[str]:
        yield from self._header.lines()
        yield from ("", *verdict_lines(self._found))
        if all(leak.kind is LeakKind.LEVELLED_OFF for leak in self._leaks):
            yield ""
            least = text.size(self._found.min_growth)
            yield f"No line's tensors kept growing by {least} or more over the recording."
            yield "A slow leak needs a longer recording or a lower --min-growth."
        for rank, leak in enumerate(self._leaks[: self._limit], 1):
            yield ""
            yield from self._describe(rank, leak)
        yield from text.more(len(self._leaks) - self._limit)
        if self._found.objects:
            yield from objects_lines(self._view, self._found.objects, self._found.within, self._limit)
        piling = [leak.live_blocks for leak in self._leaks if leak.kind is LeakKind.NEVER_FREED]
        if self._leaks and not self._view.definitions.recording.holders:
            running = {process.pid for process in self._view.processes.values() if process.end_ns is None}
            pid = next((pid for pid in self._leaks[0].pids if pid in running), None)
            how = f"run `sudo tensorsnoop why -p {pid}`, or record" if pid else "record, and stop before the job does,"
            yield from ("", f"To see what holds them, {how} with --holders.")
        frees, has_census = self._found.older_frees, any(each.has_census for each in self._view.processes.values())
        if piling and not self._view.is_estimate and not has_census and 2 * frees >= min(piling):
            yield ""
            yield f"{frees:,} blocks from before the recording were freed meanwhile. A bounded queue that"
            yield "replaces them looks like a leak until it has turned over; a longer recording tells which it is."

    def _describe(self, rank: int, leak: Leak) -> Iterator[str]:
        frame = self._sites.frame(leak.stack)
        yield f"{rank}. {text.place(frame)}"
        if frame and frame.source:
            yield f"       {frame.source}"
        blocks = f"{text.size(leak.live_bytes)} live in {text.counted(leak.live_blocks, 'block')}"
        rate = f"+{text.size(leak.bytes_per_second)}/s" + ("" if leak.margin is None else f" ±{leak.margin:.0%}")
        blocks = blocks if leak.margin is None else f"about {blocks}"
        yield f"   {rate}, {blocks} on {device_name(leak.device)}, {_KINDS[leak.kind]}"
        if ops := text.chain(self._view.definitions.stacks[leak.stack]):
            yield f"   in {ops}"
        callers, own = self._sites.callers(leak.stack)[:_CALLERS_SHOWN], self._sites.caller(leak.stack)
        for caller in callers if own is None or own in callers else [*callers[:-1], own]:
            yield f"   called from {text.place(caller)}" + (f": {caller.source}" if caller.source else "")
        if leak.burst_bytes:
            yield f"   up to {text.size(leak.burst_bytes)} went at once, as when the garbage collector frees cycles"
        for rank, holder in enumerate(leak.holders()[:_HOLDERS_SHOWN]):
            yield f"   held by {describe(holder)}"
            if rank == 0 and (tip := advice(holder)):
                yield f"       {tip}"
        if len(self._view.processes) > 1:
            yield "   in " + who_text(each for each in self._view.processes.values() if each.pid in leak.pids)
