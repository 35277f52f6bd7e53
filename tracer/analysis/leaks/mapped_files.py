"""Finds the mapped files of which ever more is resident."""

from collections import Counter
from typing import NamedTuple

from tracer.analysis.replay.batch import Batch
from tracer.analysis.replay.scan import Analysis
from tracer.analysis.replay.view import View
from tracer.model.tables import sorted_by

_LEAST_BYTES = 1 << 20


class MappedFile(NamedTuple):
    path: str
    growth_bytes: int
    resident_bytes: int


class MappedFiles(Analysis):
    tables = ("mapped_files",)

    def __init__(self, view: View) -> None:
        super().__init__(view)
        self._first: dict[tuple[int, int], int] = {}  # By process and name.
        self._last: dict[tuple[int, int], int] = {}

    def add(self, batch: Batch) -> None:
        rows = sorted_by(batch.chunk["mapped_files"], "read_ns")
        for read_ns, size, name, process in rows[["read_ns", "bytes", "name", "process"]].tolist():
            if process in self.view.processes and read_ns <= self.view.end_ns:
                if read_ns <= self.view.start_ns or (process, name) not in self._first:
                    self._first[process, name] = size
                self._last[process, name] = size

    def grown(self) -> list[MappedFile]:
        """Each process counts the pages that it has mapped, as its RSS does."""
        growth, resident = Counter[str](), Counter[str]()
        for key, size in self._last.items():
            path = self.view.definitions.names[key[1]] or "?"
            growth[path] += size - self._first[key]
            resident[path] += size
        return [MappedFile(path, size, resident[path]) for path, size in growth.most_common() if size >= _LEAST_BYTES]
