"""`report` shows allocations by site, op, category or another key, then time by op, line and function."""

import statistics
from collections.abc import Iterator, Sequence

from tracer.analysis.memory.stack_sums import Measure, StackSums
from tracer.analysis.memory.usage import Usage, UsageByKey
from tracer.analysis.replay.scan import scan
from tracer.analysis.replay.view import View
from tracer.analysis.time.ops import OpTimes
from tracer.analysis.time.profile import profile_of
from tracer.reports.parts import text
from tracer.reports.parts.callers import Caller, caller_tree
from tracer.reports.parts.header import Header
from tracer.reports.parts.keys import key_json, key_text, title
from tracer.reports.parts.shared import Json, margin
from tracer.reports.parts.times import OpTimesPart, ProfilePart


def _stack(row: Usage) -> int:
    return row.bytes_by_stack.most_common(1)[0][0]


def _odd_rank(rows: Sequence[Usage]) -> Iterator[str]:
    ranks = [row for row in rows if row.key["rank"] is not None]
    if len(ranks) < 2:
        return
    for measure, words in (("live_bytes", "has {} live"), ("bytes", "allocated {}")):
        odd = max(ranks, key=lambda row: row.sums[measure])
        usual = statistics.median(row.sums[measure] for row in ranks if row is not odd)
        if odd.sums[measure] > 1.1 * usual + (1 << 20):
            what = words.format(text.size(odd.sums[measure]))
            yield f"# rank {odd.key['rank']} stands out: it {what}, and the others' median is {text.size(usual)}"


class UsageReport:
    def __init__(self, view: View, keys: Sequence[str], callers: bool, limit: int) -> None:
        recording = view.definitions.recording
        self._view, self._keys, self._callers, self._limit = view, keys, callers, limit
        usage, ops, samples = UsageByKey(view, keys), OpTimes(view, "shape" in keys), StackSums(view, Measure.CPU)
        scan(view, usage, ops, samples)
        self._rows = usage.result()
        self._bytes = sum(row.sums["bytes"] for row in self._rows)
        self._ops = OpTimesPart(ops.result(), "shape" in keys, limit) if recording.ops else None
        self._cpu = ProfilePart(view, profile_of(view, samples), callers, limit) if recording.cpu_hertz > 0 else None
        self._header = Header(view)

    def _tree(self, row: Usage) -> Caller:
        return caller_tree(self._view.sites, row.bytes_by_stack, with_site="site" not in self._keys)

    def json(self) -> Json:
        rows = [
            key_json(self._view, row.key, _stack(row))
            | {"bytes": row.sums["bytes"], "bytes_interval": row.interval, "count": row.count}
            | {"live_bytes": row.sums["live_bytes"]}
            | {"share": row.sums["bytes"] / (self._bytes or 1), "mean_lifetime_ns": row.mean_lifetime_ns}
            | ({"callers": self._tree(row).json("bytes")} if self._callers else {})
            for row in self._rows
        ]
        times = {"ops": self._ops.json() if self._ops else None, "cpu": self._cpu.json() if self._cpu else None}
        return {"sort": list(self._keys), "rows": rows, **times, **self._header.json()}

    def lines(self) -> Iterator[str]:
        yield from self._header.lines()
        if self._view.definitions.recording.memory:
            yield from self._allocation_lines()
        for times in (self._ops, self._cpu):
            if times:
                yield from ("", *times.lines())

    def _allocation_lines(self) -> Iterator[str]:
        recording, count = self._view.definitions.recording, sum(row.count for row in self._rows)
        yield f"# {text.counted(count, 'allocation')} of {text.size(self._bytes)}"
        if "op" in self._keys and not (recording.ops or recording.native):
            yield "# this recording has no ops; record with --ops, or without --no-native"
        shown = self._rows[: self._limit]
        cells = [
            [
                text.share(row.sums["bytes"], self._bytes),
                text.size(row.sums["bytes"]) + margin(row.sums["bytes"], row.interval).ljust(6 if row.interval else 0),
                f"{row.count:,}",
                text.size(row.sums["live_bytes"]),
                text.duration(row.mean_lifetime_ns),
                *(key_text(self._view, name, value, _stack(row)) for name, value in row.key.items()),
            ]
            for row in shown
        ]
        titles, *lines = text.table(["Share", "Bytes", "Count", "Live", "Lifetime", *map(title, self._keys)], cells, 5)
        yield from ("", titles)
        for row, line in zip(shown, lines, strict=True):
            yield line
            if self._callers:
                yield from self._tree(row).lines(row.sums["bytes"])
        yield from text.more(len(self._rows) - self._limit)
        if list(self._keys) == ["rank"]:
            yield from _odd_rank(self._rows)
