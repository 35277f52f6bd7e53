"""Describes what a recording is asked to do."""

import platform
import re
from dataclasses import dataclass

from tracer.model.definitions import DEFAULT_HEAP_BUDGET, Recording
from tracer.model.devices import type_of

DEFAULT_RING_BYTES = 32 << 20
DEFAULT_HERTZ = 99


@dataclass(frozen=True)
class Options:
    duration: float | None = None
    wait: float | None = None
    memory: bool = True
    ops: bool = False
    ops_matching: str = ""  # A regular expression. It needs `ops`.
    device: str = ""  # A kind of device, such as "cuda".
    tensors: bool = False
    names: bool = False  # It needs `memory`, and does not go with `tensors`.
    native: bool = True
    census: bool = True
    follow: bool = True
    sample_bytes: int = 0
    budget: float = 0.0  # As a fraction.
    is_brief: bool = False  # The first readings of memory are not spread out to fit the budget.
    holders: bool = False
    heap: bool = False
    heap_on_demand: bool = False  # A process's heap is followed from when it has `wants_heap`.
    heap_budget: float = DEFAULT_HEAP_BUDGET  # With `budget`, the heap has a share of that instead.
    cpu_hertz: int = 0
    wall: bool = False  # It needs `cpu_hertz` and `native`.
    steps: bool = False  # Backward passes are marked.
    max_size: int | None = None
    ring_bytes: int = DEFAULT_RING_BYTES
    debug_folders: tuple[str, ...] = ()

    @property
    def reading_budget(self) -> float:
        """Gives the budget that paces the first readings of memory, which is 0 if none does."""
        return 0.0 if self.is_brief else self.budget

    def records(self, device: int) -> bool:
        return not self.device or device & 0xFF == type_of(self.device)

    def times(self, op: str) -> bool:
        return re.search(self.ops_matching, op) is not None

    def recording(self, domains: list[str]) -> Recording:
        """Describes the recording that these options make on this host."""
        facts = (
            "memory",
            "ops",
            "tensors",
            "native",
            "cpu_hertz",
            "wall",
            "sample_bytes",
            "budget",
            "device",
            "ops_matching",
        )
        chosen = {name: getattr(self, name) for name in facts}
        return Recording(host=platform.node(), kernel=platform.release(), domains=domains, **chosen)
