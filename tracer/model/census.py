"""Describes what a process holds at one moment, and what holds that."""

import enum
from dataclasses import dataclass, field
from typing import Generic, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from tracer.model.codes import Trait
from tracer.model.definitions import Container, Gpu, Process
from tracer.model.storages import Storage, Storages

Result = TypeVar("Result")


class Segment(NamedTuple):
    address: int
    bytes: int
    device: int
    stream: int  # Its handle.
    traits: Trait


@dataclass
class Census:
    pid: int
    storages: Storages = field(default_factory=Storages)
    # The addresses of its TensorImpls.
    tensors: NDArray[np.uint64] = field(default_factory=lambda: np.zeros(0, np.uint64))
    segments: list[Segment] | None = None  # None if they could not all be read.
    cuda_state: int = 0  # As its storages have it.
    gpus: tuple[Gpu, ...] = ()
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
    gpus: tuple[Gpu, ...] = ()
    warnings: list[str] = field(default_factory=list)


@dataclass
class Containers:
    """Holds the Python objects of one process that retain the most memory, or that have grown."""

    containers: list[Container] = field(default_factory=list)
    bytes: int = 0  # Of all its objects.
    objects: int = 0
    gpus: tuple[Gpu, ...] = ()
    warnings: list[str] = field(default_factory=list)


@dataclass
class Family(Generic[Result]):
    """Holds what was read of a process and of each descendant that has PyTorch, parents first."""

    members: list[tuple[Process, Result]] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)  # Of the processes that could not be read.


class Readings(NamedTuple):
    """Holds what was read of a job at one time."""

    time_ns: int
    tensors: Family[Holders]
    grown: Family[Containers]  # Since the readings before these.
