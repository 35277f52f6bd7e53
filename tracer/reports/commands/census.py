"""`census` lists every live storage, grouped by the tensors that view it."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

from tracer.model.census import Census, Shape, Storage
from tracer.model.devices import device_name
from tracer.reports.parts import text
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
    names = sorted(each.name for each in storages if each.name)
    return "".join(names[:1]) + (f" and {len(names) - 1:,} more" if len(names) > 1 else "")


class CensusReport:
    def __init__(self, census: Census, limit: int) -> None:
        self._census = census
        self._limit = limit
        self._storages = sorted(census.storages, key=lambda storage: -storage.bytes)
        self._by_device: Counter[str] = Counter()
        for storage in self._storages:
            self._by_device[device_name(storage.device)] += storage.bytes

    def json(self) -> Json:
        storages = [
            {
                "address": storage.address,
                "bytes": storage.bytes,
                "device": device_name(storage.device),
                "source": storage.source.name.lower(),
                "name": storage.name,
                "category": storage.category.label,
                "tensors": [{"shape": shape, "dtype": dtype} for shape, dtype in storage.tensors],
            }
            for storage in self._storages
        ]
        census = self._census
        scan = {"scanned_bytes": census.scanned_bytes, "scan_seconds": census.seconds}
        totals = {"pid": census.pid, "bytes": self._by_device.total(), "devices": self._by_device}
        return {**totals, "storages": storages, **scan, "partial": bool(census.warnings), "warnings": census.warnings}

    def lines(self) -> Iterator[str]:
        census = self._census
        devices = ", ".join(f"{text.size(size)} on {name}" for name, size in self._by_device.most_common())
        yield f"# process {census.pid}: {text.counted(len(self._storages), 'storage')}" + (devices and f", {devices}")
        yield from (f"# partial: {warning}" for warning in census.warnings)
        groups: dict[tuple[int, str, str, str, str], list[Storage]] = defaultdict(list)
        by_category: Counter[str] = Counter()
        for each in self._storages:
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
