"""`report`: allocations by site, op, thread, process or device, then time by op, line and function."""

from collections.abc import Iterator, Sequence
from typing import Any

from tracer.analysis.usage import Usage, find_usage
from tracer.analysis.view import View
from tracer.reports import text
from tracer.reports.callers import Caller, caller_tree
from tracer.reports.context import Context, Json, site_json, site_text
from tracer.reports.times import CpuTimes, OpTimes


class UsageReport:
    def __init__(self, view: View, keys: Sequence[str], callers: bool, limit: int) -> None:
        recording = view.definitions.recording
        self._view = view
        self._keys = keys
        self._callers = callers
        self._limit = limit
        self._rows = find_usage(view, keys)
        self._bytes = sum(row.sums["bytes"] for row in self._rows)
        self._ops = OpTimes(view, limit) if recording.ops else None
        self._cpu = CpuTimes(view, callers, limit) if recording.cpu_hertz > 0 else None
        self._context = Context(view)

    def _tree(self, row: Usage) -> Caller:
        return caller_tree(self._view.sites, row.bytes_by_stack, with_site="site" not in self._keys)

    def _key_json(self, row: Usage, name: str) -> Json:
        value: Any = row.key[name]
        if name == "site":
            return site_json(self._view, row.bytes_by_stack.most_common(1)[0][0])
        return dict(zip(("pid", "tid", "thread"), value, strict=True)) if name == "thread" else {name: value}

    def _key_text(self, row: Usage, name: str) -> str:
        value: Any = row.key[name]
        if name == "site":
            return site_text(self._view.sites, row.bytes_by_stack.most_common(1)[0][0])
        if name == "thread":
            return f"{value[0]}/{value[1]} {value[2] or ''}"
        return f"[no {name}]" if value is None else str(value)

    def json(self) -> Json:
        # The site first, so that a node that is a sort key replaces the site's commonest one.
        keys = sorted(self._keys, key=lambda name: name != "site")
        rows = [
            {key: value for name in keys for key, value in self._key_json(row, name).items()}
            | {name: row.sums[name] for name in ("bytes", "count", "live_bytes")}
            | {"share": row.sums["bytes"] / (self._bytes or 1), "mean_lifetime_ns": row.mean_lifetime_ns}
            | ({"callers": self._tree(row).json("bytes")} if self._callers else {})
            for row in self._rows
        ]
        times = {"ops": self._ops.json() if self._ops else None, "cpu": self._cpu.json() if self._cpu else None}
        return {"sort": list(self._keys), "rows": rows, **times, **self._context.json()}

    def lines(self) -> Iterator[str]:
        yield from self._context.lines()
        if self._view.definitions.recording.memory:
            yield from self._allocation_lines()
        for times in (self._ops, self._cpu):
            yield from ("", *times.lines()) if times else ()

    def _allocation_lines(self) -> Iterator[str]:
        recording, count = self._view.definitions.recording, sum(row.sums["count"] for row in self._rows)
        yield f"# {text.counted(count, 'allocation')} of {text.size(self._bytes)}"
        if "op" in self._keys and not (recording.ops or recording.native):
            yield "# this recording has no ops; record with --ops, or without --no-native"
        shown = self._rows[: self._limit]
        cells = [
            [
                text.share(row.sums["bytes"], self._bytes),
                text.size(row.sums["bytes"]),
                f"{row.sums['count']:,}",
                text.size(row.sums["live_bytes"]),
                text.duration(row.mean_lifetime_ns),
                *(self._key_text(row, name) for name in self._keys),
            ]
            for row in shown
        ]
        keys = [name.upper() if name == "pid" else name.title() for name in self._keys]
        titles, *lines = text.table(["Share", "Bytes", "Count", "Live", "Lifetime", *keys], cells, 5)
        yield from ("", titles)
        for row, line in zip(shown, lines, strict=True):
            yield line
            if self._callers:
                yield from self._tree(row).lines(row.sums["bytes"])
        yield from text.more(len(self._rows) - self._limit)
