"""Describes what a recording is asked to do."""

import platform
from dataclasses import dataclass

from tracer.model.definitions import Recording

DEFAULT_RING_BYTES = 32 << 20


@dataclass(frozen=True)
class Options:
    duration: float | None = None
    wait: float | None = None
    memory: bool = True
    ops: bool = False
    tensors: bool = False
    native: bool = True
    census: bool = True
    follow: bool = True
    sample_bytes: int = 0
    budget: float = 0.0  # As a fraction.
    holders: bool = False
    cpu_hertz: int = 0
    max_size: int | None = None
    ring_bytes: int = DEFAULT_RING_BYTES
    debug_folders: tuple[str, ...] = ()

    def recording(self, domains: list[str]) -> Recording:
        """Describes the recording that these options make on this host."""
        facts = ("memory", "ops", "tensors", "native", "cpu_hertz", "sample_bytes", "budget")
        chosen = {name: getattr(self, name) for name in facts}
        return Recording(host=platform.node(), kernel=platform.release(), domains=domains, **chosen)
