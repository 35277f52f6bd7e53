"""Describes what the judges of blocks find."""

import dataclasses
import enum
from collections import Counter
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field

from tracer.model.definitions import Holding


class LeakKind(enum.StrEnum):
    NEVER_FREED = "never_freed"
    FREED_LATE = "freed_late"
    GROWING_BUFFER = "growing_buffer"
    LEVELLED_OFF = "levelled_off"


@dataclass
class Leak:
    kind: LeakKind
    device: int
    live_bytes: int = 0
    live_blocks: int = 0
    bytes_per_second: float = 0.0
    burst_bytes: int = 0  # The most that was freed at once.
    margin: float | None = None  # Of an estimate, as a fraction of it.
    holdings: list[Holding] = field(default_factory=list)
    pids: list[int] = field(default_factory=list)
    bytes_by_stack: Counter[int] = field(default_factory=Counter)

    @property
    def stack(self) -> int:
        return self.bytes_by_stack.most_common(1)[0][0]

    def absorb(self, other: "Leak") -> None:
        for name in ("live_bytes", "live_blocks", "bytes_per_second", "holdings", "pids", "bytes_by_stack"):
            setattr(self, name, getattr(self, name) + getattr(other, name))
        self.burst_bytes = max(self.burst_bytes, other.burst_bytes)

    def holders(self) -> list[Holding]:
        """Sums the holdings of each path over the site's stacks and processes, largest first."""
        by_path: dict[str, Holding] = {}
        for each in self.holdings:
            first = by_path.get(each.path) or dataclasses.replace(each, bytes=0, count=0, viewed_bytes=0)
            sums = {name: getattr(first, name) + getattr(each, name) for name in ("bytes", "count", "viewed_bytes")}
            by_path[each.path] = dataclasses.replace(first, **sums)
        return sorted(by_path.values(), key=lambda holder: -holder.bytes)


def merged(leaks: Iterable[tuple[Hashable, Leak]]) -> dict[Hashable, Leak]:
    """Makes one leak of those that have the same key."""
    found: dict[Hashable, Leak] = {}
    for key, leak in leaks:
        if found.setdefault(key, leak) is not leak:
            found[key].absorb(leak)
    return found


def worst_first(leaks: Iterable[Leak]) -> list[Leak]:
    return sorted(leaks, key=lambda leak: (leak.kind is LeakKind.LEVELLED_OFF, -leak.bytes_per_second))
