"""What a recording is asked to do."""

from dataclasses import dataclass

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
