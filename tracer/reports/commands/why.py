"""`why` shows what holds the storages."""

from collections import Counter
from collections.abc import Iterator

from tracer.model.census import Family, Holders
from tracer.reports.commands.census import names_text
from tracer.reports.parts import text
from tracer.reports.parts.family import FamilySummary
from tracer.reports.parts.holders import advice, describe
from tracer.reports.parts.shared import Json


class WhyReport:
    def __init__(self, pid: int, family: Family[Holders], limit: int | None) -> None:
        self._limit = limit
        self._objects = sum(found.objects for _, found in family.members)
        holders = ((process, holder) for process, found in family.members for holder in found.holders)
        self._holders = sorted(holders, key=lambda each: -each[1].bytes)
        sizes = [sum(holder.bytes for holder in found.holders) for _, found in family.members]
        self._summary, self._bytes = FamilySummary(pid, family, sizes), sum(sizes)

    def json(self) -> Json:
        holders = [
            {
                "pid": process.pid,
                "path": holder.path,
                "bytes": holder.bytes,
                "count": holder.count,
                "kind": holder.kind,
                "viewed_bytes": holder.viewed_bytes,
                "names": sorted(storage.name for storage in holder.storages if storage.name),
                "devices": sorted(
                    {self._summary.device_name(process.pid, storage.device) for storage in holder.storages}
                ),
            }
            for process, holder in self._holders
        ]
        return {**self._summary.json(), "python_objects": self._objects, "holders": holders}

    def lines(self) -> Iterator[str]:
        shown, rest = text.fold(self._holders, lambda each: each[1].bytes, self._bytes, self._limit)
        storages = text.counted(sum(holder.count for _, holder in self._holders), "storage")
        yield from self._summary.lines(f"{text.size(self._bytes)} in {storages}")
        yield ""
        for process, holder in shown:
            devices = Counter(self._summary.device_name(process.pid, storage.device) for storage in holder.storages)
            where = "" if devices.keys() == {"cpu"} else f" on {', '.join(devices)}"
            where += f" ({names})" if (names := names_text(holder.storages)) else ""
            what = self._summary.prefix(process) + describe(holder)
            yield f"{text.share(holder.bytes, self._bytes):>6}  {what}{where}"
        yield from rest
        large = [holder for _, holder in shown if 20 * holder.bytes >= self._bytes]
        tips = dict.fromkeys(filter(None, map(advice, large)))
        if tips:
            yield from ("", *tips)
