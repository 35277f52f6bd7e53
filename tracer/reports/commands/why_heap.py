"""`why --heap` shows the Python objects that retain the most memory, or those that have grown."""

from collections.abc import Iterator

from tracer.model.census import Containers, Family
from tracer.model.definitions import Container
from tracer.reports.parts import text
from tracer.reports.parts.containers import container_json, container_text, cures
from tracer.reports.parts.family import FamilySummary
from tracer.reports.parts.shared import Json

_UNSEEN = "What native code allocates is not counted here: `tensorsnoop record --heap` finds it."
# A cure is given only for a holder that has this much of the whole.
_NOTABLE_SHARE = 0.1


def _weight(container: Container) -> float:
    """Containers are read at different moments, so their rates are compared and not their gains."""
    return container.bytes_per_second or container.bytes


class WhyHeapReport:
    def __init__(self, pid: int, family: Family[Containers], limit: int | None, shows_growth: bool) -> None:
        self._limit, self._shows_growth = limit, shows_growth
        self._objects = sum(found.objects for _, found in family.members)
        rows = [(process, each) for process, found in family.members for each in found.containers]
        self._rows = sorted(rows, key=lambda row: -_weight(row[1]))
        sizes = [found.bytes for _, found in family.members]
        self._summary, self._bytes = FamilySummary(pid, family, sizes), sum(sizes)

    def json(self) -> Json:
        holders = [{"pid": process.pid, **container_json(each)} for process, each in self._rows]
        return {**self._summary.json(), "python_objects": self._objects, "holders": holders}

    def lines(self) -> Iterator[str]:
        yield from self._summary.lines(f"{text.size(self._bytes)} in {text.counted(self._objects, 'Python object')}")
        yield ""
        whole = sum(_weight(each) for _, each in self._rows) if self._shows_growth else self._bytes
        shown, rest = text.fold(self._rows, lambda row: _weight(row[1]), whole, self._limit)
        for process, each in shown:
            share = text.share(_weight(each), whole)
            yield f"{share:>6}  {self._summary.prefix(process)}{container_text(each)}"
        yield from rest
        if self._shows_growth and not self._rows:
            yield "No Python object grew."
        yield from cures(each for _, each in self._rows if _weight(each) >= _NOTABLE_SHARE * whole)
        yield from ("", _UNSEEN)
