"""Reads BPF ring buffers in place. bcc's reader would call Python once for every record."""

import mmap
import struct
import time
from collections.abc import Iterator

import numpy as np

from tracer.model.tables import Table
from tracer.target.arch import host

_BUSY, _DISCARDED = 1 << 31, 1 << 30
_HEADER_BYTES = 8
# The kernel maps the data twice, so that a record that wraps reads as one. Only this much of the second
# copy is mapped here, since each copy counts in our RSS.
_LONGEST_RECORD = 128 << 10
_PATIENCE_SECONDS = 1.0


class _Ring:
    """Barriers keep four steps in order: read the producer's position, a header, its record, then release that."""

    def __init__(self, descriptor: int, size: int) -> None:
        self.descriptor = descriptor
        self.size = size
        self._span = size + min(size, _LONGEST_RECORD)
        page = mmap.PAGESIZE
        self._consumer = np.frombuffer(mmap.mmap(descriptor, page), np.uint64, 1)
        shared = mmap.mmap(descriptor, page + self._span, prot=mmap.PROT_READ, offset=page)
        self._producer = np.frombuffer(shared, np.uint64, 1)
        self._data = memoryview(shared)[page:]

    @property
    def pending_bytes(self) -> int:
        return int(self._producer[0]) - int(self._consumer[0])

    def _wait_for(self, at: int) -> int | None:
        """The record's length and flags. Its writer may have been preempted, but not for long."""
        host.memory_barrier()
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while (header := int(struct.unpack_from("I", self._data, at)[0])) & _BUSY:
            if time.monotonic() > deadline:
                return None
            time.sleep(0.0002)
        return header


class EventRing(_Ring):
    """Records of one size."""

    def __init__(self, descriptor: int, size: int, layout: np.dtype[np.void]) -> None:
        super().__init__(descriptor, size)
        self._layout = layout
        self._slot = np.dtype([("header", "u4"), ("page", "u4"), ("record", np.void, layout.itemsize)])

    @property
    def pending(self) -> int:
        return self.pending_bytes // self._slot.itemsize

    def take(self, count: int) -> Table:
        """`count` of the pending records, or fewer if one of them stays busy."""
        records = np.empty(count, self._slot["record"])
        taken = 0
        while taken < count:
            at = int(self._consumer[0]) % self.size
            if self._wait_for(at) is None:
                break
            slots = np.frombuffer(
                self._data, self._slot, min(count - taken, (self._span - at) // self._slot.itemsize), at
            )
            busy = np.flatnonzero(slots["header"] & _BUSY)
            ready = int(busy[0]) if len(busy) else len(slots)
            host.memory_barrier()
            records[taken : taken + ready] = slots["record"][:ready]
            host.memory_barrier()
            taken += ready
            self._consumer[0] += ready * self._slot.itemsize
        return records[:taken].view(self._layout)


class DetailRing(_Ring):
    """Records of any size."""

    def records(self) -> Iterator[bytes]:
        """Those that had been begun when this was called."""
        end = int(self._producer[0])
        while (position := int(self._consumer[0])) < end:
            at = position % self.size
            header = self._wait_for(at)
            if header is None:
                return
            length = header & ~_DISCARDED
            host.memory_barrier()
            record = bytes(self._data[at + _HEADER_BYTES : at + _HEADER_BYTES + length])
            host.memory_barrier()
            self._consumer[0] = position + _HEADER_BYTES + (length + 7) // 8 * 8
            if not header & _DISCARDED:
                yield record
