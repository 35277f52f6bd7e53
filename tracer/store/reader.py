"""Opens a trace, whole or not, and gives its chunks one at a time."""

import errno
import itertools
import os
import stat
from collections.abc import Callable, Iterator, Sequence
from typing import Self

import numpy as np

from tracer.model.definitions import Definitions
from tracer.model.errors import Failure
from tracer.model.lifetimes import BLOCKS, distinct_ids
from tracer.model.tables import ALLOCATION, ENDING, OPEN, Chunk, Source, State, Table, empty, join, project, where
from tracer.store.format import columns, notes, sections
from tracer.store.format.sections import Block, Damaged, Kind

_MAX_BYTES = 1 << 56
_MAX_WEIGHT = 1 << 40


class Trace:
    """Sees the file as it was when it was opened. Reading ends at the first damage, which `damage` names."""

    def __init__(self, path: str) -> None:
        self._begin(path, [path], Definitions())
        self._checkpoints: list[Block] = []
        self._censuses: list[Block] = []
        self._descriptor = _open(path)
        try:
            self._index()
        except BaseException:
            self.close()
            raise

    def _begin(self, path: str, paths: list[str], definitions: Definitions) -> None:
        """All that a trace which is made of others shares with a file."""
        self.path = path  # As reports name it.
        self.paths = paths
        self.definitions = definitions
        self.damage: str | None = None
        # Is told the time that reading has reached.
        self.progress: Callable[[int], None] = lambda _: None

    def _index(self) -> None:
        self.size = self._whole_size = os.fstat(self._descriptor).st_size
        self.version = _read_version(self._descriptor, self.path)
        self.end_ns, end = 0, sections.FILE_HEADER.size
        try:
            for block in sections.scan(self._descriptor, end, self.size):
                if block.kind == Kind.NOTES:
                    notes.apply(sections.unpack(self._descriptor, block), self.definitions)
                elif block.kind == Kind.CENSUS:
                    self._censuses.append(block)
                elif block.kind in (Kind.CHECKPOINT, Kind.CHUNK):
                    if block.start_ns < self.end_ns:
                        raise Damaged("its blocks are out of order")
                    self.end_ns = block.end_ns
                    if block.kind == Kind.CHECKPOINT:
                        self._checkpoints.append(block)
                end = block.offset + block.size
            if end < self.size:
                self.damage = f"it is truncated after byte {end:,}"
        except Damaged as damage:
            self.damage = f"{damage} at byte {end:,}"
        self._whole_size = end
        if not self._checkpoints:
            raise Failure(
                f"{self.path} has no whole block of events: {self.damage or 'it is truncated'}",
                "Copy it again, or record again.",
            )
        self.start_ns = self._checkpoints[0].start_ns
        self._processes = np.array(sorted(self.definitions.processes), np.uint32)
        for process in self.definitions.processes.values():
            process.host = process.host or self.definitions.recording.host

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        os.close(self._descriptor)

    @property
    def parts(self) -> Sequence["Trace"]:
        """One for each recording, with its own options and processes, and this trace's clock and numbers."""
        return [self]

    def chunks(self, since_ns: int = 0, tables: frozenset[str] | None = None) -> Iterator[Chunk]:
        """From the last checkpoint before `since_ns`. The first chunk has the blocks that were live there."""
        chunks = self.stored_chunks(since_ns, tables)
        if (first := next(chunks, None)) is None:
            return
        found = self.found_later(first.end_ns) if tables is None or tables & {*BLOCKS} else empty(ALLOCATION)
        endings = project(where(found, found["end_ns"] != OPEN), ENDING)
        found["end_ns"], found["state"] = OPEN, State.LIVE
        if len(found) and (tables is None or "allocations" in tables):
            first.tables["allocations"] = distinct_ids(join([first["allocations"], found], ALLOCATION))
        yield first
        for chunk in chunks:
            if (due := endings["end_ns"] <= chunk.end_ns).any():
                chunk.tables["endings"] = join([chunk["endings"], endings[due]], ENDING)
                endings = endings[~due]
            yield chunk

    def stored_chunks(self, since_ns: int, tables: frozenset[str] | None, after_ns: int = -1) -> Iterator[Chunk]:
        """As `chunks`, but without what a census found later, and without those that end by `after_ns`."""
        earlier = [block for block in self._checkpoints if block.start_ns < min(since_ns, self.end_ns + 1)]
        block = checkpoint = earlier[-1] if earlier else self._checkpoints[0]
        rest = sections.scan(self._descriptor, checkpoint.offset + checkpoint.size, self._whole_size)
        try:
            for block in itertools.chain([checkpoint], (each for each in rest if each.kind == Kind.CHUNK)):
                if block.end_ns > self.end_ns:
                    return
                if block.end_ns > after_ns:
                    self.progress(block.end_ns)
                    yield self._read(block, tables)
        except Damaged as damage:
            self._note(damage, block)

    def found_later(self, time_ns: int) -> Table:
        """Blocks that were live at a time, and that a census found only after it."""
        found = []
        for block in self._censuses:
            try:
                found += [self._read(block, None)["allocations"]] if block.end_ns > time_ns else []
            except Damaged as damage:
                self._note(damage, block)
                break
        rows = join(found, ALLOCATION)
        return where(rows, rows["end_ns"] > time_ns)

    def _note(self, damage: Damaged, block: Block) -> None:
        self.damage = f"{damage} at byte {block.offset:,}"
        self.end_ns = min(self.end_ns, block.start_ns)

    def _read(self, block: Block, wanted: frozenset[str] | None) -> Chunk:
        tables = columns.decode(sections.Payload(self._descriptor, block), wanted)
        for table in tables.values():
            self._validate(table, block)
        return Chunk(block.start_ns, block.end_ns, tables)

    def _validate(self, table: Table, block: Block) -> None:
        names = table.dtype.names or ()
        earliest = block.start_ns if block.kind == Kind.CHUNK else 0
        bounds = {
            "stack": (0, len(self.definitions.stacks) - 1),
            "signature": (0, len(self.definitions.signatures) - 1),
            "name": (0, len(self.definitions.names) - 1),
            "weight": (1, _MAX_WEIGHT),
            "cost_ns": (0, OPEN),
            "bytes": (0, _MAX_BYTES if "id" in names else OPEN),
            "state": (0, max(State)),
            "source": (0, max(Source)),
            "alloc_ns": (earliest, block.end_ns),
            "time_ns": (earliest, block.end_ns),
            "start_ns": (0, block.end_ns),
            "end_ns": (earliest, OPEN if "alloc_ns" in names else block.end_ns),
        }
        for name in set(names) & set(bounds):
            values = np.ascontiguousarray(table[name])
            if not bounds[name][0] <= values.min() <= values.max() <= bounds[name][1]:
                raise Damaged(f"a block has an impossible {name}")
        if "id" in names and not (np.diff(table["id"]) > 0).all():
            raise Damaged("a block's IDs are out of order")
        if "alloc_ns" in names and (table["end_ns"] < table["alloc_ns"]).any():
            raise Damaged("an allocation ends before it begins")
        if "process" in names and not np.isin(table["process"], self._processes).all():
            raise Damaged("a block names a process that is not defined")


def _open(path: str) -> int:
    try:
        descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
    except FileNotFoundError:
        raise Failure(
            f"there is no trace at {path}",
            "Make one with `sudo tensorsnoop record -p PID`, or name one with -i.",
        ) from None
    except OSError as error:
        advice = {
            errno.EACCES: "A trace is private to the user who recorded it.",
            errno.EMFILE: "Name fewer traces, or raise `ulimit -n`.",
        }
        raise Failure(
            f"cannot read {path}: {error.strerror}", advice.get(error.errno or 0, "Name a trace with -i.")
        ) from None
    if not stat.S_ISREG(os.fstat(descriptor).st_mode):
        os.close(descriptor)
        raise Failure(f"{path} is not a regular file", "Name a trace with -i.")
    return descriptor


def _read_version(descriptor: int, path: str) -> int:
    header = os.pread(descriptor, sections.FILE_HEADER.size, 0)
    if not sections.MAGIC.startswith(header[: len(sections.MAGIC)]):
        raise Failure(f"{path} is not a tensorsnoop trace", "Name a file that `tensorsnoop record` wrote with -i.")
    if len(header) < sections.FILE_HEADER.size:
        raise Failure(f"{path} is empty, or truncated within its header", "Copy it again, or record again.")
    version: int = sections.FILE_HEADER.unpack(header)[1]
    if version > sections.VERSION:
        raise Failure(
            f"{path} has format version {version}, which is newer than this tensorsnoop reads ({sections.VERSION})",
            "Upgrade tensorsnoop.",
        )
    return version
