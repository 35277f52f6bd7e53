"""Writes PyTorch's memory snapshot. It has numbered devices and no processes, so each process's device is numbered."""

import functools
import itertools
import operator
import os
import pickle
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import BinaryIO

import numpy as np

from tracer.analysis.leaks.post_mortem import find_overview
from tracer.analysis.memory.segments import Segment, knows_segments, lay_out, segment_changes
from tracer.analysis.replay.batch import Batch, Changes
from tracer.analysis.replay.nesting import is_kept
from tracer.analysis.replay.scan import batches
from tracer.analysis.replay.view import View
from tracer.model.codes import Category, Domain, State, Trait
from tracer.model.definitions import Frame
from tracer.model.devices import CPU, device_name
from tracer.model.schema import ALLOCATION, BLOCKS, NOT_KNOWN
from tracer.model.tables import Integers, Table, estimated_bytes, join, sorted_by, where
from tracer.reports.exports import pickling
from tracer.reports.exports.pickling import integer, sequence, string
from tracer.reports.parts.call_paths import call_path
from tracer.reports.parts.provenance import caveats, epoch_offset_ns
from tracer.reports.parts.text import clean

_ProcessDevice = tuple[int, int]
_Entry = tuple[int, _ProcessDevice, list[bytes]]  # A time, a place, and pickled items of that place's history.
_DEVICES_SHOWN = 8
_BEYOND_ADDRESSES = 1 << 50


def _numbered(places: list[_ProcessDevice]) -> dict[_ProcessDevice, int]:
    """Numbers the devices, and a GPU keeps its own index where that is free."""
    taken: dict[int, _ProcessDevice] = {}
    for process, device in places:
        if device & 0xFF != CPU and device >> 8 < 0x80:
            taken.setdefault(device >> 8, (process, device))
    numbers, free = {place: n for n, place in taken.items()}, (n for n in itertools.count() if n not in taken)
    return numbers | {place: next(free) for place in places if place not in numbers}


def _addresses(rows: Table) -> Integers:
    """Returns the addresses by which the viewer knows blocks. Kept rows may share one, so theirs are made up."""
    return np.where(is_kept(rows), _BEYOND_ADDRESSES + (rows["id"] << 24), rows["address"].astype(np.int64))


class _Snapshot:
    """Builds a snapshot. Its entries come in order of time and are written by device, so they wait in a spool file."""

    def __init__(self, view: View, spool: BinaryIO) -> None:
        self._view, self._spool = view, spool
        self._shared = pickling.Shared()
        self._extents: dict[_ProcessDevice, list[tuple[int, int]]] = defaultdict(list)
        self._frame, self._frames = functools.cache(self._pickle_frame), functools.cache(self._pickle_stack)
        self._origin = functools.cache(self._pickle_origin)
        # Sampled blocks stand for others, and would not fit in the segments.
        self._with_segments = [n for n in view.processes if knows_segments(view, n) and not view.is_estimate]
        self._live, self._backing = self._spool_history()
        live = join([self._live, self._backing], ALLOCATION)
        self.numbers = _numbered(sorted({*self._extents, *live[["process", "device"]].tolist()}))

    def _spool_history(self) -> tuple[Table, Table]:
        """Spools the entries of the whole trace, and returns the blocks and the segments that are live at its end."""
        view = self._view
        has_gpus = any(view.processes[number].gpus for number in self._with_segments)
        backing = batches(view.derive(backing=True, tids=())) if has_gpus else iter(())
        blocks, segments = [], []
        for batch in batches(view, (*BLOCKS, "out_of_memory")):
            blocks += [where(batch.ended, batch.ended["state"] == State.LIVE), batch.unended]
            entries = [*self._block_entries(batch), *self._refusal_entries(batch)]
            if own := next(backing, None):
                segments += [where(own.ended, own.ended["state"] == State.LIVE), own.unended]
                entries += self._segment_entries(own)
            self._spool_entries(entries)
        return sorted_by(join(blocks, ALLOCATION), "address"), self._segments_of(segments)

    def _segments_of(self, tables: list[Table]) -> Table:
        rows = join(tables, ALLOCATION)
        return where(rows, (rows["domain"] == Domain.SEGMENT) & np.isin(rows["process"], self._with_segments))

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

    def _block_entries(self, batch: Batch) -> Iterator[_Entry]:
        """Yields a batch's allocations and frees. As in PyTorch's snapshots, an older block has no `alloc` entry."""
        view, shared = self._view, self._shared
        freed = where(batch.ended, batch.ended["state"] != State.LIVE)
        changed = Changes(join([view.made_in_range(batch.carried), batch.born], ALLOCATION), freed)
        alloc, *frees = (
            pickling.OPEN_MAPPING + shared.pairs(action=shared.word(action), stream=integer(0))
            for action in ("alloc", "free_requested", "free_completed")
        )
        addr, size, time_us = map(shared.word, ("addr", "size", "time_us"))
        rows, offset_ns = changed.rows, epoch_offset_ns(view)
        columns = (
            rows["process"],
            rows["device"],
            _addresses(rows),
            rows["stack"],
            changed.sign,
            np.abs(changed.deltas),
            view.labels.categories(rows),
            changed.time_ns,
        )
        for process, device, address, stack, sign, amount, category, time_ns in zip(
            *(column.tolist() for column in columns), strict=True
        ):
            rest = addr + integer(address) + size + integer(amount) + time_us + integer((time_ns + offset_ns) // 1000)
            rest += self._origin(stack, category) + pickling.CLOSE_MAPPING
            yield time_ns, (process, device), [alloc + rest] if sign > 0 else [action + rest for action in frees]

    def _entry(self, action: str, time_ns: int, place: _ProcessDevice, stack: int, **numbers: int) -> _Entry:
        numbers["time_us"] = (time_ns + epoch_offset_ns(self._view)) // 1000
        fields = {name: integer(value) for name, value in numbers.items()}
        return (
            time_ns,
            place,
            [self._shared.mapping(action=self._shared.word(action), frames=self._frames(stack), **fields)],
        )

    def _refusal_entries(self, batch: Batch) -> Iterator[_Entry]:
        for row in batch.rows("out_of_memory"):
            time_ns, process, device, stack, size, free = row[
                ["time_ns", "process", "device", "stack", "bytes", "free"]
            ].item()
            if free != NOT_KNOWN:
                yield self._entry("oom", time_ns, (process, device), stack, size=size, device_free=free, stream=0)

    def _segment_entries(self, batch: Batch) -> Iterator[_Entry]:
        born = self._segments_of([self._view.made_in_range(batch.carried), batch.born])
        ended = self._segments_of([where(batch.ended, batch.ended["state"] != State.LIVE)])
        for time_ns, place, change, stack, stream, address, size in segment_changes(born, ended):
            yield self._entry(f"segment_{change}", time_ns, place, stack, addr=address, size=size, stream=stream)

    def _spool_entries(self, entries: list[_Entry]) -> None:
        by_place = defaultdict[_ProcessDevice, list[bytes]](list)
        for _, place, items in sorted(entries, key=operator.itemgetter(0)):
            by_place[place] += items
        for place, items in by_place.items():
            offset = self._spool.tell()
            size = self._spool.write(b"".join(pickling.appended(items)))
            self._extents[place].append((offset, size))

    def _blocks(self, rows: Table) -> Iterator[tuple[int, int, bytes]]:
        """Yields the address and the size of each live block, with its pickle."""
        columns = _addresses(rows), estimated_bytes(rows), rows["stack"], self._view.labels.categories(rows)
        for address, size, stack, category in zip(*(each.tolist() for each in columns), strict=True):
            yield address, size, self._block(address, size, size, "active_allocated", self._origin(stack, category))

    def _block(self, address: int, size: int, asked: int, state: str, origin: bytes) -> bytes:
        shared = self._shared
        sizes = shared.pairs(address=integer(address), size=integer(size), requested_size=integer(asked))
        return pickling.OPEN_MAPPING + sizes + shared.pairs(state=shared.word(state)) + origin + pickling.CLOSE_MAPPING

    def _segment(
        self, place: _ProcessDevice, address: int, size: int, used: int, blocks: list[bytes], **fields: bytes
    ) -> bytes:
        fields = {"stream": integer(0), "segment_type": self._shared.word("large")} | fields
        fields |= dict.fromkeys(("allocated_size", "active_size", "requested_size"), integer(used))
        extent = {"device": integer(self.numbers[place]), "address": integer(address), "total_size": integer(size)}
        return self._shared.mapping(**extent, blocks=sequence(blocks), **fields)

    def _real_segment(self, place: _ProcessDevice, segment: Segment) -> bytes:
        shared, no_frames = self._shared, self._shared.pairs(frames=sequence())
        free = [(*gap, self._block(*gap, 0, "inactive", no_frames)) for gap in segment.gaps()]
        blocks = [block for _, _, block in sorted([*self._blocks(segment.blocks), *free])]
        return self._segment(
            place,
            segment.address,
            segment.bytes,
            segment.bytes - segment.free_bytes,
            blocks,
            stream=integer(segment.stream),
            segment_type=shared.word("small" if Trait.SMALL in segment.traits else "large"),
            is_expandable=pickle.NEWTRUE if Trait.EXPANDABLE in segment.traits else pickle.NEWFALSE,
            frames=self._frames(segment.stack),
        )

    def _segments(self) -> Iterator[bytes]:
        """Yields each live segment. A block that is in no known one, as on the CPU, is a segment by itself."""
        for place in self.numbers:
            own = (
                where(r, (r["process"] == place[0]) & (r["device"] == place[1])) for r in (self._backing, self._live)
            )
            segments, others = lay_out(*own)
            yield from (self._real_segment(place, each) for each in segments)
            yield from (
                self._segment(place, address, size, size, [block]) for address, size, block in self._blocks(others)
            )

    def legend(self) -> list[str]:
        processes = self._view.definitions.processes
        return [
            f"device {number} is {device_name(device)} of process {processes[process].pid}"
            for (process, device), number in sorted(self.numbers.items(), key=lambda item: item[1])
        ]

    def pieces(self) -> Iterator[bytes]:
        # These come first, as they add to what is shared.
        segments = sequence(self._segments())
        notes = sequence(string(clean(note)) for note in [*self.legend(), *caveats(self._view)])
        yield pickling.START + pickling.OPEN_MAPPING + string("shared") + sequence(self._shared.definitions)
        yield string("notes") + notes + string("segments") + segments
        yield string("device_traces") + sequence() + pickling.OPEN_ITEMS
        self._spool.flush()
        extents = {number: self._extents[place] for place, number in self.numbers.items()}
        for number in range(max(extents, default=0) + 1):
            yield sequence()
            for offset, size in extents.get(number, ()):
                yield os.pread(self._spool.fileno(), size, offset)
        yield pickling.CLOSE_ITEMS + pickling.CLOSE_MAPPING + pickling.STOP


def snapshot(view: View, tell: Callable[[str], None]) -> Iterator[bytes]:
    has_refusals = view.selection.until_ns is None and any(each.last_refusal_ns for each in view.processes.values())
    # A program that exits frees everything first.
    if has_refusals and (deaths := [each for each in find_overview(view).post_mortems if each.diagnosis]):
        view = view.derive(until_ns=deaths[0].time_ns)
        tell(f"the snapshot ends where process {deaths[0].process.pid} ran out of memory; --until ends it elsewhere")
    with tempfile.TemporaryFile() as spool:
        made = _Snapshot(view, spool)
        yield from made.pieces()
    legend = made.legend()
    for line in legend[:_DEVICES_SHOWN]:
        tell(f"in the snapshot, {line}")
    if len(legend) > _DEVICES_SHOWN:
        tell(f"its `notes` name all {len(legend):,} devices; choose among them with --pid")
