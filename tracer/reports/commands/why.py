"""`why` shows what holds the storages."""

from collections import Counter
from collections.abc import Iterator

from tracer.model.census import Holders
from tracer.model.devices import device_name
from tracer.reports.commands.census import names_text
from tracer.reports.parts import text
from tracer.reports.parts.holders import advice, describe
from tracer.reports.parts.shared import Json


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
                "count": holder.count,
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
        storages = text.counted(sum(holder.count for holder in found.holders), "storage")
        yield f"# process {found.pid}: {text.size(self._bytes)} in {storages}"
        yield from (f"# partial: {warning}" for warning in found.warnings)
        yield ""
        for holder in shown:
            devices = Counter(device_name(storage.device) for storage in holder.storages)
            where = "" if devices.keys() == {"cpu"} else f" on {', '.join(devices)}"
            where += f" ({names})" if (names := names_text(holder.storages)) else ""
            yield f"{text.share(holder.bytes, self._bytes):>6}  {describe(holder)}{where}"
        yield from text.more(len(found.holders) - self._limit)
        large = [holder for holder in shown if 20 * holder.bytes >= self._bytes]
        tips = dict.fromkeys(filter(None, map(advice, large)))
        if tips:
            yield from ("", *tips)
