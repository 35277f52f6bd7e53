"""`why`: what holds the storages."""

from collections import Counter
from collections.abc import Iterator

from tracer.model.census import Hold, Holders
from tracer.model.devices import device_name
from tracer.reports.commands.census import names_text
from tracer.reports.parts import text
from tracer.reports.parts.header import Json

ADVICE = {
    Hold.CYCLE: "An unreachable cycle is freed only when the garbage collector runs: break it, or use weakref.",
    Hold.NONE: "No holder was found for some: C++ code holds them, or they were in use while the process was read.",
}
_GRAPH_ADVICE = "A tensor with a grad_fn keeps all that its graph saved: keep .item() or .detach(), or use no_grad."
_VIEW_ADVICE = "A view keeps its whole storage: keep a .clone() of it."


def _pins(size: int, viewed_bytes: int) -> bool:
    return 2 * viewed_bytes <= size


def describe(path: str, size: int, count: int, viewed_bytes: int) -> str:
    if _pins(size, viewed_bytes):
        views = f"{text.counted(count, 'view')} of {text.size(viewed_bytes / max(1, count))}"
        return f"{path}: {views} {'pins' if count == 1 else 'pin'} {text.size(size)}"
    return f"{path}: {text.size(size)} in {text.counted(count, 'storage')}"


def advice(path: str, kind: str, size: int, viewed_bytes: int) -> str | None:
    if kind in ADVICE:
        return ADVICE[Hold(kind)]
    return _GRAPH_ADVICE if " -> grad_fn" in path else _VIEW_ADVICE if _pins(size, viewed_bytes) else None


class WhyReport:
    def __init__(self, found: Holders, limit: int) -> None:
        self._found = found
        self._limit = limit
        self._bytes = sum(holder.bytes for holder in found.holders)

    def json(self) -> Json:
        found = self._found
        holders = [
            {
                "path": holder.path,
                "bytes": holder.bytes,
                "count": len(holder.storages),
                "kind": holder.kind,
                "viewed_bytes": holder.viewed_bytes,
                "names": sorted(storage.name for storage in holder.storages if storage.name),
                "devices": sorted({device_name(storage.device) for storage in holder.storages}),
            }
            for holder in found.holders
        ]
        totals = {"pid": found.pid, "bytes": self._bytes, "python_objects": found.objects}
        return {**totals, "holders": holders, "partial": bool(found.warnings), "warnings": found.warnings}

    def lines(self) -> Iterator[str]:
        found, shown = self._found, self._found.holders[: self._limit]
        storages = text.counted(sum(len(holder.storages) for holder in found.holders), "storage")
        yield f"# process {found.pid}: {text.size(self._bytes)} in {storages}"
        yield from (f"# partial: {warning}" for warning in found.warnings)
        yield ""
        for holder in shown:
            devices = Counter(device_name(storage.device) for storage in holder.storages)
            where = "" if devices.keys() == {"cpu"} else f" on {', '.join(devices)}"
            where += f" ({names})" if (names := names_text(holder.storages)) else ""
            held = describe(holder.path, holder.bytes, len(holder.storages), holder.viewed_bytes)
            yield f"{text.share(holder.bytes, self._bytes):>6}  {held}{where}"
        yield from text.more(len(found.holders) - self._limit)
        large = [holder for holder in shown if 20 * holder.bytes >= self._bytes]
        tips = dict.fromkeys(filter(None, (advice(h.path, h.kind, h.bytes, h.viewed_bytes) for h in large)))
        yield from ("", *tips) if tips else ()
