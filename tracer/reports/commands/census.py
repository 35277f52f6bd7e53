"""`census` lists every live storage, grouped by the tensors that view it."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

from tracer.model.census import Census, Family, Shape, Storage
from tracer.model.devices import device_name
from tracer.reports.parts import text
from tracer.reports.parts.family import FamilySummary
from tracer.reports.parts.shared import Json

_SHAPES_SHOWN = 3


def shapes_text(tensors: Sequence[Shape]) -> str:
    counts = Counter(tensors)
    ordered = sorted(counts.items(), key=lambda item: (-item[1], item[0][0] or (), item[0][1] or ""))
    shown = [
        f"{dtype or '?'}{'[?]' if shape is None else list(shape)}" + (f" x{count:,}" if count > 1 else "")
        for (shape, dtype), count in ordered
    ]
    more = [f"{len(shown) - _SHAPES_SHOWN:,} more"] if len(shown) > _SHAPES_SHOWN else []
    return ", ".join(shown[:_SHAPES_SHOWN] + more) or "[no tensor]"


def names_text(storages: Sequence[Storage]) -> str:
    names = sorted({each.name for each in storages if each.name})
    return "".join(names[:1]) + (f" and {len(names) - 1:,} more" if len(names) > 1 else "")


class CensusReport:
    def __init__(self, pid: int, family: Family[Census], limit: int) -> None:
        self._censuses = [census for _, census in family.members]
        self._limit = limit
        self._summary = FamilySummary(pid, family, [sum(s.bytes for s in each.storages) for each in self._censuses])
        found = ((census.pid, storage) for census in self._censuses for storage in census.storages)
        self._storages = sorted(found, key=lambda each: -each[1].bytes)
        self._by_device: Counter[str] = Counter()
        for _, storage in self._storages:
            self._by_device[device_name(storage.device)] += storage.bytes

    def json(self) -> Json:
        storages = [
            {
                "pid": pid,
                "address": storage.address,
                "bytes": storage.bytes,
                "device": device_name(storage.device),
                "source": storage.source.name.lower(),
                "name": storage.name,
                "category": storage.category.label,
                "tensors": [{"shape": shape, "dtype": dtype} for shape, dtype in storage.tensors],
            }
            for pid, storage in self._storages
        ]
        return {
            **self._summary.json(),
            "devices": self._by_device,
            "storages": storages,
            "scanned_bytes": sum(census.scanned_bytes for census in self._censuses),
            "scan_seconds": sum(census.seconds for census in self._censuses),
        }

    def lines(self) -> Iterator[str]:
        devices = ", ".join(f"{text.size(size)} on {name}" for name, size in self._by_device.most_common())
        yield from self._summary.lines(text.counted(len(self._storages), "storage") + (devices and f", {devices}"))
        groups: dict[tuple[int, str, str, str, str], list[Storage]] = defaultdict(list)
        by_category: Counter[str] = Counter()
        for _, each in self._storages:
            kind = device_name(each.device), each.source.name.lower(), shapes_text(each.tensors)
            groups[each.bytes, *kind, each.category.label or ""].append(each)
            by_category[each.category.label or "other"] += each.bytes
        if by_category.keys() - {"other"}:
            yield "# " + ", ".join(f"{text.size(size)} {name}" for name, size in by_category.most_common())
        ordered = sorted(groups.items(), key=lambda item: -item[0][0] * len(item[1]))
        whole = self._by_device.total()
        rows = []
        for (size, *rest), like in ordered[: self._limit]:
            numbers = [text.share(size * len(like), whole), text.size(size * len(like)), f"{len(like):,}"]
            rows.append([*numbers, text.size(size), *rest, names_text(like)])
        titles = ["Share", "Bytes", "Count", "Each", "Device", "Source", "Viewed by", "Category", "Name"]
        yield from ("", *text.table(titles, rows, 4))
        yield from text.more(len(ordered) - self._limit)
