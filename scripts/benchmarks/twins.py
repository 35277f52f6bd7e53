"""Compares two copies of a workload that share one core, so that the host's noise slows both alike.

The scheduler switches between them every few milliseconds, which is shorter than most of the noise. Each reports the
time that it took, less the time for which it waited for the core.
"""

import contextlib
import math
import os
import random
import statistics
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import gpus
from harness import Started

from tracer.analysis.leaks.series import student

# By chance, glibc may return freed tensors to the kernel and fault them in again, which moves a step's time by a
# tenth. These settings make it keep them.
STEADY_HEAP = {"MALLOC_TRIM_THRESHOLD_": str(1 << 40), "MALLOC_MMAP_MAX_": "0"}
# Stacks are learned and named in the first moments of a recording, and a profiler fills its own caches.
WARM_UP_SECONDS = 1.0
ON_A_GPU = "launches"


def start(workload: str) -> Started:
    python = gpus.PYTHON if workload == ON_A_GPU else sys.executable
    target = Started([python, Path(__file__).with_name("stepper.py"), workload], env=os.environ | STEADY_HEAP)
    target.out.until("READY")
    target.ask("measure 1500")
    return target


class Times(NamedTuple):
    """Holds each twin's mean seconds for a step."""

    traced: float
    plain: float


class Ratio(NamedTuple):
    """Holds a ratio of step times, between the bounds of its 95% confidence interval."""

    low: float
    value: float
    high: float

    def __str__(self) -> str:
        return f"{self.value:.3f} ({self.low:.3f}-{self.high:.3f})"


def ratio(rounds: Sequence[Sequence[Times]]) -> Ratio:
    """Returns the geometric mean. Each twin is traced once in a round, so a difference between them cancels out."""
    logs = [statistics.mean(math.log(each.traced / each.plain) for each in halves) for halves in rounds]
    mean, margin = statistics.mean(logs), student(len(logs) - 1, 0.025) * statistics.stdev(logs) / math.sqrt(len(logs))
    return Ratio(math.exp(mean - margin), math.exp(mean), math.exp(mean + margin))


class Twins:
    def __init__(self, first: Started, second: Started) -> None:
        self._targets = [first, second]

    def _run(self, traced: Started, seconds: float) -> Times:
        for target in self._targets:
            target.tell(f"run {round(1000 * seconds)}")
        step = {target: target.answer() for target in self._targets}
        return Times(step.pop(traced), *step.values())

    def round(
        self, attach: Callable[[Started], contextlib.AbstractContextManager[object]], seconds: float, is_cold: bool
    ) -> list[Times]:
        """Attaches a tool to each twin in turn, and times both of them for so many seconds each time."""
        halves = []
        for traced in random.sample(self._targets, 2):
            with attach(traced):
                if not is_cold:
                    self._run(traced, WARM_UP_SECONDS)
                halves.append(self._run(traced, seconds))
        return halves


@contextlib.contextmanager
def twins_of(workload: str) -> Iterator[Twins]:
    """The twins have the last core to themselves. The tools that are started meanwhile have the others."""
    with contextlib.ExitStack() as stack:
        cores = os.sched_getaffinity(0)
        stack.callback(os.sched_setaffinity, 0, cores)
        os.sched_setaffinity(0, {max(cores)})
        targets = []
        for _ in range(2):
            targets.append(start(workload))
            stack.callback(targets[-1].kill)
        os.sched_setaffinity(0, cores - {max(cores)} or cores)
        yield Twins(*targets)
