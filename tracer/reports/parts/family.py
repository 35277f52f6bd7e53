"""Renders what `census` and `why` say of a job as a whole: its processes, and why the answer may be partial."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from tracer.model.census import Census, Containers, Family, Holders
from tracer.model.definitions import Process
from tracer.model.devices import common_numbers, device_name
from tracer.reports.parts import text
from tracer.reports.parts.processes import who_text
from tracer.reports.parts.shared import Json

_PROCESSES_SHOWN = 16


class FamilySummary:
    """`sizes` has the bytes of each member of the family."""

    def __init__(
        self, pid: int, family: Family[Census] | Family[Holders] | Family[Containers], sizes: Sequence[int]
    ) -> None:
        self._pid = pid
        self._sizes = [(process, size) for (process, _), size in zip(family.members, sizes, strict=True)]
        self._warnings = list(family.warnings)
        self._gpus = common_numbers({each.pid: replace(each, gpus=found.gpus) for each, found in family.members})
        for process, result in family.members:
            self._warnings += (f"{self.prefix(process)}{warning}" for warning in result.warnings)

    @property
    def has_children(self) -> bool:
        return [process.pid for process, _ in self._sizes] != [self._pid]

    def device_name(self, pid: int, device: int) -> str:
        return device_name(self._gpus.get((pid, device), device))

    def prefix(self, process: Process) -> str:
        return f"{who_text([process])}: " if self.has_children else ""

    def json(self) -> Json:
        processes = [{"pid": each.pid, "role": each.role, "rank": each.rank, "bytes": n} for each, n in self._sizes]
        totals = {"pid": self._pid, "bytes": sum(size for _, size in self._sizes), "processes": processes}
        return {**totals, "partial": bool(self._warnings), "warnings": self._warnings}

    def lines(self, total: str) -> Iterator[str]:
        yield f"# process {self._pid}{' and its children' if self.has_children else ''}: {total}"
        if self.has_children:
            largest = sorted((each for each in self._sizes if each[1]), key=lambda each: -each[1])
            yield from (f"#   {self.prefix(each)}{text.size(size)}" for each, size in largest[:_PROCESSES_SHOWN])
            if len(largest) > _PROCESSES_SHOWN:
                yield f"#   and {len(largest) - _PROCESSES_SHOWN:,} more; --json has them all"
        users = {process.pid for process, size in self._sizes if size}
        moved = [(pid, own, device) for (pid, own), device in self._gpus.items() if own != device and pid in users]
        for pid, own, device in moved[:_PROCESSES_SHOWN]:
            yield f"# {device_name(device)} is what process {pid} calls {device_name(own)}"
        yield from (f"# partial: {warning}" for warning in self._warnings)
