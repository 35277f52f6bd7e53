"""Follows the blocks that malloc's windows sampled, and writes those that last."""

import heapq
import itertools
import random
from collections import defaultdict
from collections.abc import Container
from dataclasses import dataclass

import numpy as np

from probes.layouts import BLOCK_KEY, MALLOC_SAMPLE_BYTES
from tracer.capture.bpf.syscall import Map
from tracer.capture.heap.kept import Kept, Piece
from tracer.capture.heap.malloc_windows import Cycle
from tracer.capture.heap.reading import Reading, domain_of, line_of
from tracer.model.codes import Domain, Trait
from tracer.target.heap.blocks import Head, head_if_in_use, is_same_block

_MOST_OF_A_STACK = 16  # In one window.
_MOST_FOLLOWED = 50_000
_CHECKS_AT_A_TIME = 2_000
# Under a small budget the next cycle is far off, so a block that has lived this long is read without waiting for it.
_LASTING_NS = 2_000_000_000


@dataclass(eq=False)
class _Sample:
    piece: Piece
    window: int
    head: Head = ()
    has_lasted: bool = False


class MallocSamples:
    """Most frees fall between the windows, so a block is also read, ever more seldom, to see that it is still there."""

    def __init__(self, process: int, watched: Map, kept: Kept, claimed: Container[int]) -> None:
        """`claimed` has the addresses of the blocks that are counted as the items of a container."""
        self._process, self._watched, self._kept, self._claimed = process, watched, kept, claimed
        self._samples: dict[int, _Sample] = {}
        self._fresh: dict[int, list[_Sample]] = defaultdict(list)  # By window, until its cycle has ended.
        self._due: list[tuple[int, int, _Sample]] = []  # A heap, by the cycle after which each is read next.
        self._order = itertools.count()
        self._newest: tuple[int, list[_Sample]] = 0, []  # When the last cycle ended, and what its window saw.
        # What one window alone kept may be a rare event that its weight makes huge. It waits here for a second.
        self._first_of_line: dict[tuple[int, ...], list[_Sample]] = {}
        self._proven_lines: set[tuple[int, ...]] = set()

    def took(self, address: int, size: int, window: int, stack: int, tid: int) -> None:
        self.gave(address)
        weight = max(1.0, MALLOC_SAMPLE_BYTES / max(1, size))
        piece = Piece(Domain.MALLOC, stack, tid, address, size, weight=weight, traits=Trait.KEPT | Trait.SAMPLED)
        self._samples[address] = sample = _Sample(piece, window)
        self._fresh[window].append(sample)

    def gave(self, address: int) -> None:
        if sample := self._samples.pop(address, None):
            self._kept.end(sample.piece)

    def drop(self, address: int) -> None:
        if address in self._samples:
            self.gave(address)
            self._unwatch(address)

    def has_written(self, address: int) -> bool:
        return address in self._samples and self._samples[address].has_lasted

    def _unwatch(self, address: int) -> None:
        self._watched.delete(np.array((address, self._process, 0, 0), BLOCK_KEY).tobytes())

    def _is_followed(self, sample: _Sample) -> bool:
        return self._samples.get(sample.piece.address) is sample

    def _thinned(self, samples: list[_Sample], reading: Reading, weight: float) -> list[_Sample]:
        """Takes the survivors of one stack, and lets a few stand for all."""
        domain = domain_of(reading.definitions, samples[0].piece.stack)
        random.shuffle(samples)
        count = _MOST_OF_A_STACK if domain is not None else 0
        for each in samples[count:]:
            self.drop(each.piece.address)
        for each in samples[:count]:
            each.piece.domain = domain or Domain.MALLOC
            each.piece.weight *= weight * max(1.0, len(samples) / count)
        return samples[:count]

    def _check(self, sample: _Sample, reading: Reading) -> bool:
        piece = sample.piece
        head = head_if_in_use(reading.pages, piece.address, piece.bytes) if piece.bytes >= 32 else None
        if head is None or piece.address in self._claimed or (sample.head and not is_same_block(sample.head, head)):
            return False
        if sample.head and not sample.has_lasted:
            if reading.bytes_inside(piece.address, piece.address + piece.bytes):
                return False
            piece.type, sample.has_lasted = reading.type_of(piece.domain, head), True
            self._write(sample, line_of(reading.definitions, piece.stack))
        sample.head = head
        return True

    def _write(self, sample: _Sample, line: tuple[int, ...]) -> None:
        waiting = [*self._first_of_line.pop(line, ()), sample]
        waiting = waiting if waiting[0].window == sample.window else list(filter(self._is_followed, waiting))
        if line in self._proven_lines or waiting[0].window != sample.window:
            self._proven_lines.add(line)
            for each in waiting:
                self._kept.begin(each.piece)
        else:
            self._first_of_line[line] = waiting

    def end_cycle(self, cycle: Cycle, reading: Reading) -> None:
        by_stack = defaultdict(list)
        for sample in filter(self._is_followed, self._fresh.pop(cycle.window, [])):
            by_stack[sample.piece.stack].append(sample)
        due = [each for samples in by_stack.values() for each in self._thinned(samples, reading, cycle.weight)]
        self._newest = cycle.end_ns, [*due]
        while self._due and self._due[0][0] <= cycle.window and len(due) < _CHECKS_AT_A_TIME:
            due.append(heapq.heappop(self._due)[2])
        for sample in filter(self._is_followed, sorted(due, key=lambda each: each.window)):
            if not self._check(sample, reading):
                self.drop(sample.piece.address)
            elif sample.piece.id and len(self._samples) > _MOST_FOLLOWED:
                # It has lasted, and is taken to stay.
                del self._samples[sample.piece.address]
                self._unwatch(sample.piece.address)
            else:
                later = cycle.window + max(1, (cycle.window - sample.window) // 3)
                heapq.heappush(self._due, (later, next(self._order), sample))

    def confirm_newest(self, now_ns: int, reading: Reading) -> None:
        end_ns, samples = self._newest
        if now_ns - end_ns >= _LASTING_NS:
            self._newest = end_ns, []
            for sample in filter(self._is_followed, samples):
                if not self._check(sample, reading):
                    self.drop(sample.piece.address)

    def close(self) -> None:
        for address in self._samples:
            self._unwatch(address)
