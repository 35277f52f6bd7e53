"""Describes what a process holds at one moment, and what holds that."""

import enum
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from tracer.model.codes import Category, Provider
from tracer.model.definitions import Process
from tracer.model.names import Part

Result = TypeVar("Result")
Shape = tuple[tuple[int, ...] | None, str | None]  # With its dtype.


@dataclass(slots=True)
class Storage:
    """Storages that overlap, as several wrappers of one array do, are one of these."""

    address: int
    bytes: int
    device: int
    source: Provider
    tensors: list[Shape] = field(default_factory=list)
    share: int = 0
    name: str | None = None
    category: Category = Category.UNKNOWN
    owner: int = 0  # The address of one of its StorageImpls.
    parts: list[Part] = field(default_factory=list)  # If several named tensors share it.
    seen_ns: int = 0  # For one that has a holder: a moment, by the monotonic clock, at which that held it.

    @property
    def block_address(self) -> int:
        """A shared storage may begin after a header, within the mapping that the probes report."""
        return self.address & ~0xFFF if self.source is Provider.SHARED else self.address


@dataclass
class Census:
    pid: int
    storages: list[Storage] = field(default_factory=list)  # By device, then address.
    tensors: list[int] = field(default_factory=list)  # The addresses of its TensorImpls.
    scanned_bytes: int = 0
    seconds: float = 0.0
    cost_ns: int = 0  # To the process, as a budget reckons it.
    # Why the answer may be partial.
    warnings: list[str] = field(default_factory=list)


class Hold(enum.StrEnum):
    PATH = "path"
    NATIVE = "native"  # No Python object refers to the start of the path.
    CYCLE = "cycle"
    NONE = "none"


@dataclass
class Holder:
    path: str
    kind: Hold
    storages: list[Storage] = field(default_factory=list)
    viewed_bytes: int = 0  # Of the tensors through which the storages are held.

    @property
    def bytes(self) -> int:
        return sum(storage.bytes for storage in self.storages)

    @property
    def count(self) -> int:
        return len(self.storages)


@dataclass
class Holders:
    pid: int
    holders: list[Holder] = field(default_factory=list)  # Largest first.
    objects: int = 0
    warnings: list[str] = field(default_factory=list)


@dataclass
class Family(Generic[Result]):
    """Holds what was read of a process and of each descendant that has PyTorch, parents first."""

    members: list[tuple[Process, Result]] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)  # Of the processes that could not be read.
