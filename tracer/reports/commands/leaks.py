"""`leaks`: the lines whose live bytes keep growing."""

import functools
from collections.abc import Iterator

from tracer.analysis.leaks.exact import Kind, Leak, find_leaks, working_windows, worst_first
from tracer.analysis.leaks.objects import Fate, find_objects
from tracer.analysis.leaks.verdict import Verdict, added, find_verdict
from tracer.analysis.leaks.windowed import find_windowed_leaks
from tracer.analysis.memory.totals import count_older_frees
from tracer.analysis.replay.view import View
from tracer.model.devices import device_name
from tracer.model.schema import OPEN
from tracer.reports.commands.why import advice, describe
from tracer.reports.parts import text
from tracer.reports.parts.header import Context, Json, frame_json, site_json
from tracer.reports.parts.objects import objects_json, objects_lines
from tracer.reports.parts.processes import who_text
from tracer.reports.parts.verdict import verdict_json, verdict_lines

_KINDS = {
    Kind.NEVER_FREED: "never freed",
    Kind.FREED_LATE: "freed late, in bulk",
    Kind.GROWING_BUFFER: "a growing buffer: each block is freed, and the next is larger",
    Kind.LEVELLED_OFF: "levelled off: it grew for most of the recording and then stopped, as a cache does",
}
_CALLERS_SHOWN = 3
_HOLDERS_SHOWN = 3


def _holders(leak: Leak) -> list[Json]:
    """Over the site's stacks and processes, largest first."""
    by_path: dict[str, Json] = {}
    for each in leak.holdings:
        holder = by_path.setdefault(each.path, {"path": each.path, "kind": each.kind})
        for name in ("bytes", "count", "viewed_bytes"):
            holder[name] = holder.get(name, 0) + getattr(each, name)
    return sorted(by_path.values(), key=lambda holder: -holder["bytes"])


def _interval(leak: Leak) -> list[int] | None:
    if leak.margin is None:
        return None
    return [round(leak.bytes_per_second * factor) for factor in (max(0, 1 - leak.margin), 1 + leak.margin)]


def _judge(view: View, min_growth: int) -> tuple[list[Leak], Verdict | None]:
    windowed, kept = find_windowed_leaks(view, min_growth)
    leaks = find_leaks(view, min_growth) + windowed
    windows = working_windows(view).values()
    start_ns, end_ns = min((w.start_ns for w in windows), default=0), max((w.end_ns for w in windows), default=OPEN)
    # A process that was there before us counts from the first reading, whenever it first allocates.
    was_running = any(process.gap_start_ns is None for process in view.processes.values())
    return leaks, find_verdict(view, view.start_ns if was_running else start_ns, min(end_ns, view.end_ns), kept)


def _by_site(view: View, leaks: list[Leak]) -> list[Leak]:
    found: dict[tuple[int, int, Kind], Leak] = {}
    for leak in leaks:
        first = found.setdefault((int(view.sites.of_stack[leak.stack]), leak.device, leak.kind), leak)
        if first is not leak:
            first.absorb(leak)
    return list(found.values())


class LeaksReport:
    def __init__(self, view: View, min_growth: int, limit: int, within: str | None = None) -> None:
        self._view = view
        self._min_growth = min_growth
        self._limit = limit
        self._sites = view.sites
        # Each recording has its own span, sampling and moments of reading.
        judged = [_judge(part, min_growth) for part in view.parts()]
        leaks = worst_first(_by_site(view, [leak for found, _ in judged for leak in found]))
        self._leaks = [leak for leak in leaks if not within or view.sites.is_within(leak.stack, within)]
        self._within = within
        self._older_frees = count_older_frees(view)
        by_process = working_windows(view)
        self._objects = find_objects(view, by_process, within) if view.definitions.recording.tensors else None
        verdicts = [verdict for _, verdict in judged if verdict]
        self._verdict = functools.reduce(added, verdicts) if verdicts else None
        self._context = Context(view)

    def excess(self, allowed: int) -> str | None:
        """What has leaked, if it is more than that. Objects that own no bytes exceed only a limit of 0."""
        leaked = sum(leak.live_bytes for leak in self._leaks if leak.kind is not Kind.LEVELLED_OFF)
        survivors = self._objects.survivors if self._objects else []
        count = sum(
            each.count for each in survivors if not each.by_torch and (self._within or each.fate is Fate.ACCUMULATING)
        )
        if leaked > allowed:
            return f"{text.size(leaked)} leaked, which is over {text.size(allowed)}"
        return f"{text.counted(count, 'tensor object')} leaked" if count and not allowed else None

    def json(self) -> Json:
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
                "holders": _holders(leak) if self._view.definitions.recording.holders else None,
                "callers": [frame_json(frame) for frame in self._sites.callers(leak.stack)],
            }
            for leak in self._leaks
        ]
        extra = {
            **objects_json(self._view, self._objects),
            **verdict_json(self._verdict),
            "older_frees": self._older_frees,
        }
        return {"sites": sites, **extra, **self._context.json()}

    def lines(self) -> Iterator[str]:
        yield from self._context.lines()
        yield from ("", *verdict_lines(self._verdict, self._min_growth, bool(self._leaks)))
        if all(leak.kind is Kind.LEVELLED_OFF for leak in self._leaks):
            yield ""
            yield f"No line's tensors kept growing by {text.size(self._min_growth)} or more over the recording."
            yield "A slow leak needs a longer recording or a lower --min-growth."
        for rank, leak in enumerate(self._leaks[: self._limit], 1):
            yield ""
            yield from self._describe(rank, leak)
        yield from text.more(len(self._leaks) - self._limit)
        if self._objects:
            yield from objects_lines(self._view, self._objects, self._within, self._limit)
        piling = [leak.live_blocks for leak in self._leaks if leak.kind is Kind.NEVER_FREED]
        if self._leaks and not self._view.definitions.recording.holders:
            running = {process.pid for process in self._view.processes.values() if process.end_ns is None}
            pid = next((pid for pid in self._leaks[0].pids if pid in running), None)
            how = f"run `sudo tensorsnoop why -p {pid}`, or record" if pid else "record, and stop before the job does,"
            yield from ("", f"To see what holds them, {how} with --holders.")
        if (
            piling
            and not self._view.is_estimate
            and not any(process.has_census for process in self._view.processes.values())
            and 2 * self._older_frees >= min(piling)
        ):
            yield ""
            yield f"{self._older_frees:,} blocks from before the recording were freed meanwhile. A bounded queue that"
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
        for rank, holder in enumerate(_holders(leak)[:_HOLDERS_SHOWN]):
            yield f"   held by {describe(holder['path'], holder['bytes'], holder['count'], holder['viewed_bytes'])}"
            if rank == 0 and (tip := advice(holder["path"], holder["kind"], holder["bytes"], holder["viewed_bytes"])):
                yield f"       {tip}"
        if len(self._view.processes) > 1:
            yield "   in " + who_text(each for each in self._view.processes.values() if each.pid in leak.pids)
