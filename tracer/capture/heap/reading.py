"""Gives one round of checks what it needs to know of a process: its memory, its blocks and its stacks."""

import functools
import os

import numpy as np

from tracer.capture.blocks.lifetimes import Lifetimes
from tracer.capture.processes.traced import Traced
from tracer.model.codes import Domain
from tracer.model.definitions import NATIVE_ORIGINS, Definitions, Frame, Origin
from tracer.model.devices import CPU
from tracer.model.tables import Integers, sorted_by, where
from tracer.target.heap.blocks import Head, native_type, python_type
from tracer.target.objects.types import Types
from tracer.target.process.memory_copy import MemoryCopy
from tracer.target.process.pages import Pages
from tracer.target.process.residency import OTHER_MALLOC

# What these take straight from the C library is the data of tensors and arrays, which have probes of their own.
_COUNTED_ELSEWHERE = ("libc10.so", "_multiarray_umath")


def _library(frame: Frame) -> str:
    return os.path.basename(frame.library or "")


def domain_of(definitions: Definitions, stack: int) -> Domain | None:
    """Tells whose block a stack asked the C library for, or gives none if that is counted elsewhere."""
    frames = (definitions.frames[number] for number in definitions.stacks[stack].frames)
    caller = next((each for each in frames if not _library(each).startswith(("libc.so", "libc-2"))), None)
    if caller is None:
        return Domain.MALLOC
    if _library(caller).startswith(_COUNTED_ELSEWHERE) or OTHER_MALLOC.match(_library(caller)):
        return None
    return Domain.MALLOC if caller.origin == Origin.NATIVE else Domain.PYTHON


def line_of(definitions: Definitions, stack: int) -> tuple[int, ...]:
    """Identifies the user's own line, or else the Python part of a stack, or else all of it."""
    numbers = definitions.stacks[stack].frames
    python = tuple(each for each in numbers if definitions.frames[each].origin not in NATIVE_ORIGINS)
    return tuple(each for each in python if definitions.frames[each].origin == Origin.USER)[:1] or python or numbers


class Reading:
    """Each part is read when it is first asked for."""

    def __init__(self, process: Traced, blocks: Lifetimes, definitions: Definitions) -> None:
        self._process, self._blocks, self.definitions = process, blocks, definitions
        self._pages: Pages | None = None

    @property
    def pages(self) -> Pages:
        self._pages = self._pages or Pages(self._process.live)
        return self._pages

    @functools.cached_property
    def _types(self) -> Types | None:
        return Types(MemoryCopy(self.pages), python) if (python := self._process.image.python) else None

    @functools.cached_property
    def _inner(self) -> tuple[Integers, Integers]:
        rows = self._blocks.live(self._process.number)
        rows = sorted_by(where(rows, rows["device"] == CPU), "address")
        starts = rows["address"].astype(np.int64)
        # A tensor may lie in an array.
        ends = np.maximum.accumulate(starts + rows["bytes"])
        sizes = ends - np.maximum(starts, np.concatenate([starts[:1], ends[:-1]]))
        return starts, np.concatenate([[0], np.cumsum(sizes)])

    def bytes_inside(self, start: int, end: int) -> int:
        """Sums the tensors and arrays that begin in a range."""
        starts, sums = self._inner
        return int(sums[np.searchsorted(starts, end)] - sums[np.searchsorted(starts, start)])

    def type_of(self, domain: Domain, head: Head) -> str | None:
        if domain is Domain.PYTHON:
            return python_type(self._types, head) if self._types else None
        return native_type(self.pages, head)

    def close(self) -> None:
        if self._pages:
            self._pages.close()
