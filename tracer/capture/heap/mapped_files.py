"""Reads how much of each mapped file is resident, whenever their total has grown."""

import queue
import re
import time
from collections import Counter
from collections.abc import Container
from typing import NamedTuple

import numpy as np

from tracer.capture.stacks.catalog import Catalog
from tracer.model.schema import LAYOUTS
from tracer.model.tables import Chunk
from tracer.target.process.live import LiveProcess, parse_mapping

_NOTABLE_BYTES = 1 << 20
_LEAST_CHANGE = 64 << 10
_MOST_FILES = 200  # At one reading. A data set may have a file for each sample.
_ENTRY = re.compile(
    r"^([0-9a-f]+-[0-9a-f]+ [^\n]*)\n.*?^Rss: +(\d+) kB.*?^Anonymous: +(\d+) kB", re.MULTILINE | re.DOTALL
)
_SHARED_MEMORY = ("/dev/", "/memfd:", "/SYSV")


class _Reading(NamedTuple):
    time_ns: int
    total: int
    sizes: Counter[str]


def _resident_files(process: LiveProcess) -> Counter[str]:
    sizes = Counter[str]()
    for line, resident, copied in _ENTRY.findall(process.text("smaps")):
        if (mapping := parse_mapping(line)).file[1] and not mapping.path.startswith(_SHARED_MEMORY):
            sizes[mapping.path] += 1024 * (int(resident) - int(copied))
    return sizes


class MappedFiles:
    """`read` is called in the thread that takes the readings, and `write` in the main one."""

    def __init__(self) -> None:
        self._last: dict[int, _Reading] = {}
        self._rows = queue.SimpleQueue[tuple[int, int, str, int]]()

    def read(self, number: int, process: LiveProcess, total: int) -> None:
        last = self._last.get(number)
        if last and abs(total - last.total) < _NOTABLE_BYTES:
            return
        now = self._last[number] = _Reading(time.monotonic_ns(), total, _resident_files(process))
        if last and now.sizes:
            for path, change in ((now.sizes - last.sizes) | (last.sizes - now.sizes)).most_common(_MOST_FILES):
                if change >= _LEAST_CHANGE:
                    for each in (last, now):
                        self._rows.put((each.time_ns, each.sizes[path], path, number))

    def write(self, chunk: Chunk, processes: Container[int], catalog: Catalog) -> None:
        found = [self._rows.get() for _ in range(self._rows.qsize())]
        rows = [(*each, catalog.name(path), number) for *each, path, number in found if number in processes]
        chunk.add("mapped_files", np.array(rows, LAYOUTS["mapped_files"]))
        for number in chunk.ended:
            self._last.pop(number, None)
