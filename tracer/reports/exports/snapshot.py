"""Writes PyTorch's memory snapshot. It has numbered devices and no processes, so each process's device is numbered."""

import functools
import itertools
import os
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import BinaryIO

import numpy as np

from tracer.analysis.replay.batch import Batch, Changes
from tracer.analysis.replay.scan import batches
from tracer.analysis.replay.view import View
from tracer.model.codes import Category, State
from tracer.model.definitions import Frame
from tracer.model.devices import CPU, device_name
from tracer.model.schema import ALLOCATION
from tracer.model.tables import Table, estimated_bytes, join, sorted_by, where
from tracer.reports.exports import pickling
from tracer.reports.exports.paths import call_path
from tracer.reports.exports.pickling import integer, sequence, string
from tracer.reports.exports.provenance import caveats, epoch_offset_ns
from tracer.reports.parts.text import clean

_Heap = tuple[int, int]  # A process and a device.
_HEAPS_TOLD = 8


def _numbered(heaps: list[_Heap]) -> dict[_Heap, int]:
    """Numbers the devices, and a GPU keeps its own index where that is free."""
    taken: dict[int, _Heap] = {}
    for process, device in heaps:
        if device & 0xFF != CPU and device >> 8 < 0x80:
            taken.setdefault(device >> 8, (process, device))
    numbers, free = {heap: n for n, heap in taken.items()}, (n for n in itertools.count() if n not in taken)
    return numbers | {heap: next(free) for heap in heaps if heap not in numbers}


class _Snapshot:
    """Entries wait in a file, as they are listed by device and come by time."""

    def __init__(self, view: View, spool: BinaryIO) -> None:
        self._view, self._spool = view, spool
        self._shared = pickling.Shared()
        self._extents: dict[_Heap, list[tuple[int, int]]] = defaultdict(list)
        self._frame, self._frames = functools.cache(self._pickle_frame), functools.cache(self._pickle_stack)
        self._origin = functools.cache(self._pickle_origin)
        left = []
        for batch in batches(view):
            left.append(where(batch.ended, batch.ended["state"] == State.LIVE))
            self._add_entries(batch)
        self._live = sorted_by(join([batch.unended, *left], ALLOCATION), "address")
        heaps = {*self._extents, *zip(self._live["process"].tolist(), self._live["device"].tolist(), strict=True)}
        self.numbers = _numbered(sorted(heaps))

    def _pickle_frame(self, frame: Frame) -> bytes:
        name, file = clean(frame.name or "[unknown]"), clean(frame.file or frame.library or "")
        shared = self._shared
        fields = {"filename": shared.word(file), "line": integer(frame.line or 0), "name": shared.word(name)}
        return shared.once(shared.mapping(**fields))

    def _pickle_stack(self, stack: int) -> bytes:
        return self._shared.once(sequence(map(self._frame, call_path(self._view, stack))))

    def _pickle_origin(self, stack: int, category: int) -> bytes:
        pairs = self._shared.pairs(frames=self._frames(stack))
        if self._view.definitions.recording.tensors:
            pairs += self._shared.pairs(category=self._shared.word(Category(category).name.lower()))
        return pairs

    def _add_entries(self, batch: Batch) -> None:
        """Adds the entries; as in PyTorch's own snapshots, a block from before the history has no `alloc`."""
        view, shared = self._view, self._shared
        freed = where(batch.ended, batch.ended["state"] != State.LIVE)
        changed = Changes(join([view.made_in_range(batch.carried), batch.born], ALLOCATION), freed)
        alloc, *frees = (
            pickling.OPEN_MAPPING + shared.pairs(action=shared.word(action), stream=integer(0))
            for action in ("alloc", "free_requested", "free_completed")
        )
        addr, size, time_us = map(shared.word, ("addr", "size", "time_us"))
        rows, entries = changed.rows, defaultdict[_Heap, list[bytes]](list)
        columns = (
            *(rows[name] for name in ("process", "device", "address", "stack")),
            *(changed.sign, np.abs(changed.deltas), view.labels.categories(rows)),
            (changed.time_ns + epoch_offset_ns(view)) // 1000,
        )
        for process, device, address, stack, sign, amount, category, time in zip(
            *(column.tolist() for column in columns), strict=True
        ):
            rest = addr + integer(address) + size + integer(amount) + time_us + integer(time)
            rest += self._origin(stack, category) + pickling.CLOSE_MAPPING
            entries[process, device] += [alloc + rest] if sign > 0 else [action + rest for action in frees]
        for heap, items in entries.items():
            self._extents[heap].append((self._spool.tell(), self._spool.write(b"".join(pickling.appended(items)))))

    def _segments(self, rows: Table) -> Iterator[bytes]:
        """The allocator's own segments are not seen, so each block is one."""
        shared = self._shared
        columns = (
            *(rows[name] for name in ("process", "device", "address", "stack")),
            *(estimated_bytes(rows), self._view.labels.categories(rows)),
        )
        for process, device, address, stack, amount, category in zip(*(c.tolist() for c in columns), strict=True):
            start, size = integer(address), integer(amount)
            block = shared.pairs(address=start, size=size, requested_size=size, state=shared.word("active_allocated"))
            block = pickling.OPEN_MAPPING + block + self._origin(stack, category) + pickling.CLOSE_MAPPING
            yield shared.mapping(
                device=integer(self.numbers[process, device]),
                address=start,
                stream=integer(0),
                segment_type=shared.word("large"),
                blocks=sequence([block]),
                **dict.fromkeys(("total_size", "allocated_size", "active_size", "requested_size"), size),
            )

    def legend(self) -> list[str]:
        processes = self._view.definitions.processes
        return [
            f"device {number} is {device_name(device)} of process {processes[process].pid}"
            for (process, device), number in sorted(self.numbers.items(), key=lambda item: item[1])
        ]

    def pieces(self) -> Iterator[bytes]:
        # These come first, as they add to what is shared.
        segments = sequence(self._segments(self._live))
        notes = sequence(string(clean(note)) for note in [*self.legend(), *caveats(self._view)])
        yield pickling.START + pickling.OPEN_MAPPING + string("shared") + sequence(self._shared.definitions)
        yield string("notes") + notes + string("segments") + segments
        yield string("device_traces") + sequence() + pickling.OPEN_ITEMS
        self._spool.flush()
        extents = {number: self._extents[heap] for heap, number in self.numbers.items()}
        for number in range(max(extents, default=0) + 1):
            yield sequence()
            for offset, size in extents.get(number, ()):
                yield os.pread(self._spool.fileno(), size, offset)
        yield pickling.CLOSE_ITEMS + pickling.CLOSE_MAPPING + pickling.STOP


def snapshot(view: View, tell: Callable[[str], None]) -> Iterator[bytes]:
    with tempfile.TemporaryFile() as spool:
        made = _Snapshot(view, spool)
        yield from made.pieces()
    legend = made.legend()
    for line in legend[:_HEAPS_TOLD]:
        tell(f"in the snapshot, {line}")
    if len(legend) > _HEAPS_TOLD:
        tell(f"its `notes` name all {len(legend):,} devices; choose among them with --pid")
