"""Describes a PyTorch job that is running on this machine."""

from dataclasses import dataclass, field


@dataclass
class Job:
    pid: int  # That of the process which has all the others below it.
    user: str
    age_seconds: float
    command: str
    processes: int = 0  # Those that have PyTorch.
    ranks: set[int] = field(default_factory=set)
    resident_bytes: int = 0  # Of the largest, as forks share most of their pages.
