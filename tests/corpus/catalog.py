"""Lists the programs. Each is a function with a label, and a leaking one marks the line to name with CULPRIT."""

import importlib
import inspect
from collections.abc import Callable
from dataclasses import dataclass

# The judge was developed on "development", and "later" was written after the judge. "heap" needs --heap.
PARTS = {
    "development": ("training", "serving", "caches", "frameworks"),
    "later": ("later_healthy", "later_leaking"),
    "heap": ("heap_healthy", "heap_leaking"),
}
_PROGRAMS = {}


@dataclass
class Program:
    run: Callable
    label: str
    # The leak goes on for only a part of the recording, and its rate is that of this part.
    is_partial: bool = False

    @property
    def part(self):
        return next(part for part, modules in PARTS.items() if self.run.__module__.split(".")[-1] in modules)

    @property
    def culprits(self):
        lines, first = inspect.getsourcelines(self.run)
        return [first + at for at, line in enumerate(lines) if "# CULPRIT" in line]


def _labelled(label, **details):
    def register(function):
        _PROGRAMS[function.__name__] = Program(function, label, **details)
        return function

    return register


healthy, leaking, leaking_for_a_part = _labelled("healthy"), _labelled("leak"), _labelled("leak", is_partial=True)
# A cache that is still filling cannot be told from a leak, so these have no score.
filling = _labelled("filling")


def programs():
    for modules in PARTS.values():
        for module in modules:
            importlib.import_module(f"corpus.{module}")
    return _PROGRAMS
