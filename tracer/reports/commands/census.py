"""`census` lists every live storage, grouped by the tensors that view it or by their names."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

from tracer.model.census import Census, Family
from tracer.model.codes import Domain
from tracer.model.names import layer_of, module_of
from tracer.model.storages import Shape, Storage
from tracer.reports.parts import text
from tracer.reports.parts.family import FamilySummary
from tracer.reports.parts.shared import Json

_SHAPES_SHOWN = 3
SORT_KEYS = ("shape", "category", "layer", "module", "name")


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
    whole = {each.name for each in storages if each.name and not each.parts}
    names = sorted(whole | {part.name for each in storages for part in each.parts})
    return "".join(names[:1]) + (f" and {len(names) - 1:,} more" if len(names) > 1 else "")


def _source_text(storage: Storage) -> str:
    return "pinned" if storage.domain is Domain.PINNED else storage.source.name.lower()


def _owners(name: str | None) -> dict[str, str | None]:
    return {"name": name, "module": module_of(name), "layer": layer_of(module_of(name))}


def _pieces(storage: Storage) -> Iterator[tuple[str | None, int]]:
    """Yields the name and the bytes of each tensor that shares a storage, and of the rest of it."""
    yield from ((part.name, part.bytes) for part in storage.parts)
    if rest := storage.bytes - sum(part.bytes for part in storage.parts):
        yield storage.name, rest


class CensusReport:
    def __init__(self, pid: int, family: Family[Census], limit: int | None, key: str = "shape") -> None:
        self._key = key
        self._censuses = [census for _, census in family.members]
        self._limit = limit
        kinds = [list(census.storages.own_kinds()) for census in self._censuses]
        self._summary = FamilySummary(pid, family, [sum(each.bytes * count for each, count in own) for own in kinds])
        found = ((census.pid, *kind) for census, own in zip(self._censuses, kinds, strict=True) for kind in own)
        # Each has a PID, a storage, and the number of storages like it.
        self._kinds = sorted(found, key=lambda each: -each[1].bytes)
        self._by_device: Counter[str] = Counter()
        for owner, storage, count in self._kinds:
            self._by_device[self._summary.device_name(owner, storage.device)] += storage.bytes * count

    def _totals(self) -> list[tuple[str | None, int, int]]:
        """Returns each value of the sort key with its bytes and its count, largest first."""
        sizes, counts = Counter[str | None](), Counter[str | None]()
        for _, storage, count in self._kinds:
            if self._key == "category":
                pieces = [(storage.category.label, storage.bytes)]
            else:
                pieces = [(_owners(name)[self._key], size) for name, size in _pieces(storage)]
            for value, size in pieces:
                sizes[value] += size * count
                counts[value] += count
        return [(value, size, counts[value]) for value, size in sizes.most_common()]

    def _rows_json(self) -> list[Json] | None:
        if self._key == "shape":
            return None
        return [{self._key: value, "bytes": size, "count": count} for value, size, count in self._totals()]

    def json(self) -> Json:
        found = ((census.pid, storage) for census in self._censuses for storage in census.storages.own())
        storages = [
            {
                "pid": pid,
                "address": storage.address,
                "bytes": storage.bytes,
                "device": self._summary.device_name(pid, storage.device),
                "source": storage.source.name.lower(),
                "domain": storage.domain.name.lower(),
                **_owners(storage.name),
                "category": storage.category.label,
                "tensors": [{"shape": shape, "dtype": dtype} for shape, dtype in storage.tensors],
                "parts": [
                    _owners(part.name) | {"address": part.address, "bytes": part.bytes} for part in storage.parts
                ],
            }
            for pid, storage in sorted(found, key=lambda each: -each[1].bytes)
        ]
        return {
            **self._summary.json(),
            "devices": self._by_device,
            "storages": storages,
            "sort": self._key,
            "rows": self._rows_json(),
            "scanned_bytes": sum(census.scanned_bytes for census in self._censuses),
            "scan_seconds": sum(census.seconds for census in self._censuses),
        }

    def lines(self) -> Iterator[str]:
        devices = ", ".join(f"{text.size(size)} on {name}" for name, size in self._by_device.most_common())
        storages = text.counted(sum(count for _, _, count in self._kinds), "storage")
        yield from self._summary.lines(storages + (devices and f", {devices}"))
        by_category: Counter[str] = Counter()
        for _, each, count in self._kinds:
            by_category[each.category.label or "other"] += each.bytes * count
        if by_category.keys() - {"other"}:
            yield "# " + ", ".join(f"{text.size(size)} {name}" for name, size in by_category.most_common())
        yield from self._lines_by_shape() if self._key == "shape" else self._lines_by_key()

    def _lines_by_key(self) -> Iterator[str]:
        totals, whole = self._totals(), self._by_device.total()
        shown, rest = text.fold(totals, lambda each: each[1], whole, self._limit)
        rows = [
            [text.share(size, whole), text.size(size), f"{count:,}", value or f"[no {self._key}]"]
            for value, size, count in shown
        ]
        yield from ("", *text.table(["Share", "Bytes", "Count", self._key.title()], rows, 3))
        yield from rest

    def _lines_by_shape(self) -> Iterator[str]:
        groups: dict[tuple[int, str, str, str, str], list[Storage]] = defaultdict(list)
        counts: Counter[tuple[int, str, str, str, str]] = Counter()
        for pid, each, count in self._kinds:
            kind = self._summary.device_name(pid, each.device), _source_text(each), shapes_text(each.tensors)
            groups[key := (each.bytes, *kind, each.category.label or "")].append(each)
            counts[key] += count
        ordered = sorted(groups, key=lambda key: -key[0] * counts[key])
        whole = self._by_device.total()
        rows, (shown, others) = [], text.fold(ordered, lambda key: key[0] * counts[key], whole, self._limit)
        for key in shown:
            (size, *rest), count = key, counts[key]
            numbers = [text.share(size * count, whole), text.size(size * count), f"{count:,}"]
            rows.append([*numbers, text.size(size), *rest, names_text(groups[key])])
        titles = ["Share", "Bytes", "Count", "Each", "Device", "Source", "Viewed by", "Category", "Name"]
        yield from ("", *text.table(titles, rows, 4))
        yield from others
