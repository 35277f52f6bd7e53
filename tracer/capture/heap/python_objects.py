"""Charges the objects that containers gain to the lines that add to them, which watchpoints reveal."""

import random
import time
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from symbolizer.memory import Unreadable, word
from tracer.capture.bpf.perf_events import watch_word
from tracer.capture.bpf.syscall import close_links
from tracer.capture.heap.kept import Kept, Level, Piece
from tracer.failures import survived
from tracer.model.codes import Domain, Trait
from tracer.model.definitions import NO_STACK
from tracer.target.heap.growth import Round
from tracer.target.heap.new_items import Gain
from tracer.target.objects.references import ITEMS_OFFSET
from tracer.target.process.live import LiveProcess

# Processors have four watchpoints, and one is left for a debugger.
_WATCHED_AT_ONCE, _HITS, _MOST_THREADS = 3, 8, 128
_ROUNDS_OF_PATIENCE = 3
_TYPES_WRITTEN, _LINES_WRITTEN = 4, 3
_LEAST_BYTES = 16 << 10  # A container that has gained less is not worth a watchpoint.
_LEAST_REST = 256 << 10
_GAINS_FOR_A_TREND = 4
_MOST_CHECKED = 32


class LargeBlocks(NamedTuple):
    """A container's larger items come from malloc or mmap, which are followed too."""

    is_sampled: Callable[[int], bool]
    claim: Callable[[list[int]], None]  # From then on they count only with their container.


@dataclass
class _Container:
    # The gains, each with the length after it. Those that wait have their scans, and the others their small bytes.
    waiting: list[tuple[int, Gain, tuple[int, int]]] = field(default_factory=list)
    written: list[tuple[int, float, list[Piece]]] = field(default_factory=list)
    lines: Counter[tuple[int, int]] = field(default_factory=Counter)  # The hits that added, by stack and thread.
    length: int = 0  # As the last hit or scan saw it.
    watched_ns: int = 0  # When its watchpoints were last set.
    tries: int = 0  # The rounds in which it was watched and grew.

    @property
    def waiting_bytes(self) -> int:
        return sum(gain.bytes_by_type.total() for _, gain, _ in self.waiting)

    @property
    def waiting_blocks(self) -> list[int]:
        return [block for _, gain, _ in self.waiting for block in gain.large_blocks]


def _main_types(sizes: Counter[str]) -> dict[str, float]:
    """The largest few stand for all."""
    main = dict((+sizes).most_common(_TYPES_WRITTEN))
    return {name: size * sizes.total() / sum(main.values()) for name, size in main.items()}


class PythonObjects:
    def __init__(
        self, process: LiveProcess, program: int, kept: Kept, arenas: Sequence[Piece], large: LargeBlocks
    ) -> None:
        """`arenas` are the last that pymalloc mapped. Their stacks are the guess where nothing better is known."""
        self._process, self._program, self._kept, self._arenas = process, program, kept, arenas
        self._large = large
        self._containers: dict[int, _Container] = {}
        self._watched: dict[int, list[int]] = {}
        self._small_bytes = 0.0  # What the containers account for in the pools.
        self._rest = Level(kept)
        self._claimed_types = Counter[str]()
        self._first_scan_ns = 0

    def resized(self, address: int, length: int, stack: int, tid: int) -> None:
        if container := self._containers.get(address - ITEMS_OFFSET):
            if length > container.length:
                container.lines[stack, tid] += 1
            container.length = length

    def _watch(self, address: int) -> list[int]:
        links = []
        for thread in self._process.threads()[:_MOST_THREADS]:
            with survived("set a watchpoint", OSError):
                links.append(watch_word(thread, address + ITEMS_OFFSET, self._program, _HITS))
        return links

    def _choose_watched(self) -> None:
        """Those with no line come first. The others are watched again in turn, as more lines may add to one."""
        sizes = {address: each.waiting_bytes for address, each in self._containers.items()}
        worth = [
            each for each, size in sizes.items() if size >= _LEAST_BYTES or (size and self._containers[each].written)
        ]
        worth.sort(key=lambda each: (self._containers[each].lines.total() // _HITS, -sizes[each]))
        # One that is seldom added to keeps its watchpoint.
        idle = [each for each in self._watched if each in self._containers and not self._containers[each].lines]
        for each in close_links(link for at in self._watched.keys() - idle for link in self._watched.pop(at)):
            each.result()
        for address in [each for each in worth if each not in self._watched][: _WATCHED_AT_ONCE - len(self._watched)]:
            self._watched[address], self._containers[address].watched_ns = self._watch(address), time.monotonic_ns()

    def _guess(self) -> tuple[int, int]:
        arena = random.choice(self._arenas) if self._arenas else None
        return (arena.stack, arena.tid) if arena else (NO_STACK, self._process.pid)

    def _write(self, address: int, container: _Container) -> None:
        lines = dict(container.lines.most_common(_LINES_WRITTEN)) or {self._guess(): 1}
        self._large.claim(container.waiting_blocks)
        for length, gain, scans_ns in container.waiting:
            pieces = [
                Piece(Domain.PYTHON, stack, tid, address, round(size * hits / sum(lines.values())), name)
                for name, size in _main_types(gain.bytes_by_type).items()
                for (stack, tid), hits in lines.items()
            ]
            for piece in pieces:
                piece.traits, piece.is_guess = Trait.KEPT | Trait.IN_CONTAINER, not container.lines
                piece.scans_ns = scans_ns
                self._kept.begin(piece)
            container.written.append((length, gain.small_bytes, pieces))
        container.waiting = []

    def _shrink(self, container: _Container, length: int) -> None:
        while container.waiting and container.waiting[-1][0] > length:
            self._small_bytes -= container.waiting.pop()[1].small_bytes
        while container.written and container.written[-1][0] > length:
            _, small_bytes, pieces = container.written.pop()
            self._small_bytes -= small_bytes
            for piece in pieces:
                self._kept.end(piece)

    def check_lengths(self) -> None:
        """Scans that are far apart can fall in step with a container that is cleared, and then see it only grow."""
        counted = [(address, each) for address, each in self._containers.items() if each.written]
        for address, container in random.sample(counted, min(len(counted), _MOST_CHECKED)):
            with survived("read a container's length", Unreadable):
                # A list has no length while it is being sorted.
                if 0 < (length := word(self._process.read, address + ITEMS_OFFSET)) < container.written[-1][0] // 2:
                    self._shrink(container, length)

    def add(self, found: Round) -> None:
        self._first_scan_ns = self._first_scan_ns or sum(found.scans_ns) // 2
        for address, length in found.lengths.items():
            container = self._containers.setdefault(address, _Container())
            self._shrink(container, length)
            container.length = length
            if gain := found.gains.get(address):
                container.waiting.append((length, gain, found.scans_ns))
                # A collector that lags takes in several scans at once, and no watchpoint was set during those.
                container.tries += address in self._watched and container.watched_ns < found.scans_ns[1]
                self._small_bytes += gain.small_bytes
                self._claimed_types += gain.bytes_by_type
            if not length:
                del self._containers[address]
        for address in [each for each in self._watched if self._has_given_up(each)]:
            close_links(self._watched.pop(address))
        self._choose_watched()
        self.write()
        self._write_rest(found)

    def _has_given_up(self, address: int) -> bool:
        return address in self._containers and self._containers[address].tries >= _ROUNDS_OF_PATIENCE

    def _would_lose_evidence(self, container: _Container) -> bool:
        """Scans are few on a busy host. Until they show a trend, their gains must not replace samples that do."""
        is_early = not container.written and len(container.waiting) < _GAINS_FOR_A_TREND
        return is_early and any(map(self._large.is_sampled, container.waiting_blocks))

    def write(self) -> None:
        for address, container in self._containers.items():
            has_line = container.lines or self._has_given_up(address)
            if container.waiting and has_line and not self._would_lose_evidence(container):
                self._write(address, container)

    def _write_rest(self, found: Round) -> None:
        """Objects can also grow with no container that does, as a linked list's do."""
        rest = round(found.bytes - self._small_bytes)
        if rest < max(_LEAST_REST, self._small_bytes):
            return self._rest.lower(0)
        kind = next((name for name, _ in (found.bytes_by_type - self._claimed_types).most_common(1)), None)
        like = Piece(Domain.PYTHON, *self._guess(), 0, type=kind, traits=Trait.KEPT | Trait.SAMPLED, is_guess=True)
        # The first piece has all that was gained since the first scan.
        like.scans_ns = found.scans_ns if self._rest.bytes else (self._first_scan_ns, found.scans_ns[1])
        self._rest.set(rest, like)

    def close(self) -> None:
        close_links(link for links in self._watched.values() for link in links)
