"""`report`: allocations by site, op, thread, process or device, and time by op."""

from collections.abc import Iterator, Sequence
from typing import Any

from tracer.analysis.sites import Sites
from tracer.analysis.usage import Caller, Usage, caller_tree, find_op_times, find_usage
from tracer.analysis.view import View
from tracer.model.definitions import Frame
from tracer.reports import text
from tracer.reports.context import Context, Json, frame_json, site_json, site_text

_SMALLEST_BRANCH = 0.01
_DEEPEST_BRANCH = 300


class UsageReport:
    def __init__(self, view: View, keys: Sequence[str], callers: bool, limit: int) -> None:
        self._view = view
        self._keys = keys
        self._callers = callers
        self._limit = limit
        self._sites = Sites(view.definitions)
        self._rows = find_usage(view, self._sites, keys)
        self._bytes = sum(row.sums["bytes"] for row in self._rows)
        self._ops = find_op_times(view) if view.definitions.recording.ops else None
        self._context = Context(view, self._sites)

    def _tree(self, row: Usage) -> Caller:
        def path(stack: int) -> list[Frame | None]:
            site = [] if "site" in self._keys else [self._sites.frame(stack)]
            return [*site, *self._sites.callers(stack)][:_DEEPEST_BRANCH]

        return caller_tree(row.bytes_by_stack, path)

    def _key_json(self, row: Usage, name: str) -> Json:
        value: Any = row.key[name]
        if name == "site":
            return site_json(self._view, self._sites, row.bytes_by_stack.most_common(1)[0][0])
        return dict(zip(("pid", "tid", "thread"), value, strict=True)) if name == "thread" else {name: value}

    def _key_text(self, row: Usage, name: str) -> str:
        value: Any = row.key[name]
        if name == "site":
            return site_text(self._sites, row.bytes_by_stack.most_common(1)[0][0])
        if name == "thread":
            return f"{value[0]}/{value[1]} {value[2] or ''}"
        return "[no op]" if value is None else str(value)

    def json(self) -> Json:
        def branches(node: Caller) -> list[Json]:
            return [
                frame_json(c.frame) | {"bytes": c.bytes, "callers": branches(c)} for c in node.largest_first()
            ]

        rows = [
            {key: value for name in self._keys for key, value in self._key_json(row, name).items()}
            | {name: row.sums[name] for name in ("bytes", "count", "live_bytes")}
            | {"share": row.sums["bytes"] / (self._bytes or 1), "mean_lifetime_ns": row.mean_lifetime_ns}
            | ({"callers": branches(self._tree(row))} if self._callers else {})
            for row in self._rows
        ]
        ops = None if self._ops is None else [{"name": name, **sums} for name, sums in self._ops]
        return {"sort": list(self._keys), "rows": rows, "ops": ops, **self._context.json()}

    def lines(self) -> Iterator[str]:
        yield from self._context.lines()
        count = sum(row.sums["count"] for row in self._rows)
        yield f"# {text.counted(count, 'allocation')} of {text.size(self._bytes)}"
        if "op" in self._keys and all(stack.ops is None for stack in self._view.definitions.stacks[2:]):
            yield "# this recording has no ops; record with --ops"
        yield ""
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
        yield titles
        for row, line in zip(shown, lines, strict=True):
            yield line
            if self._callers:
                yield from _branches(self._tree(row), row.sums["bytes"], " " * 10)
        yield from text.more(len(self._rows) - self._limit)
        if self._ops is not None:
            yield ""
            yield from self._op_lines()

    def _op_lines(self) -> Iterator[str]:
        assert self._ops is not None
        overall = sum(sums["self_ns"] for _, sums in self._ops)
        rows = [
            [
                text.share(sums["self_ns"], overall),
                text.duration(sums["self_ns"]),
                text.duration(sums["total_ns"]),
                f"{sums['calls']:,}",
                name,
            ]
            for name, sums in self._ops[: self._limit]
        ]
        yield from text.table(["Share", "Self", "Total", "Calls", "Op"], rows, 4)
        yield from text.more(len(self._ops) - self._limit)


def _branches(node: Caller, whole: int, indent: str) -> Iterator[str]:
    """As in perf, only a fork in the tree is indented."""
    callers = [caller for caller in node.largest_first() if caller.bytes >= _SMALLEST_BRANCH * whole]
    for caller in callers:
        if caller.bytes == node.bytes:
            yield f"{indent}{text.place(caller.frame)}"
            yield from _branches(caller, whole, indent)
        else:
            yield f"{indent}|--{text.share(caller.bytes, whole)}-- {text.place(caller.frame)}"
            yield from _branches(caller, whole, indent + ("    " if caller is callers[-1] else "|   "))
