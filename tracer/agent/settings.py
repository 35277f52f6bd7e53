"""Holds what the agent is told to do."""

import re
from dataclasses import dataclass


@dataclass(frozen=True)
class Rule:
    """A process must match every part that is given."""

    cgroup: str | None = None
    uid: int | None = None
    command: re.Pattern[str] | None = None
    executable: re.Pattern[str] | None = None


@dataclass(frozen=True)
class Settings:
    rules: tuple[Rule, ...]
    budget: float = 0.01
    sample_bytes: int = 0
    native: bool = True
    census: bool = True
    heap: bool = False
    scan_seconds: float = 5.0
    folder: str = "/var/lib/tensorsnoop"
    max_size: int = 1 << 30
    rotate_seconds: float = 900.0
    listen: tuple[str, int] = ("127.0.0.1", 9877)
    top_sites: int = 10
    growth_seconds: float = 600.0
    stall_seconds: float = 300.0
