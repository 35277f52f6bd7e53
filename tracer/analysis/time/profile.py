"""Finds where clock samples fell."""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field

from tracer.analysis.memory.stack_sums import StackSums
from tracer.analysis.replay.view import View
from tracer.model.definitions import Frame


@dataclass
class Hotspot:
    key: Hashable = None
    own: Counter[int] = field(default_factory=Counter)  # Samples in it and in nothing that it called, by stack.
    total: int = 0


@dataclass
class Profile:
    samples: int
    by: dict[str, list[Hotspot]]


def _function(frame: Frame) -> Frame:
    return Frame(frame.name, None if frame.library else frame.file, None, frame.origin, library=frame.library)


def _hotspots(samples: dict[int, int], path_of: Callable[[int], Sequence[Hashable]]) -> list[Hotspot]:
    """`path_of` gives what a stack is in, innermost first."""
    found: dict[Hashable, Hotspot] = defaultdict(Hotspot)
    for stack, count in samples.items():
        path = path_of(stack) or [None]
        found[path[0]].own[stack] += count
        for key in set(path):
            found[key].key = key
            found[key].total += count
    return sorted(found.values(), key=lambda hotspot: (-hotspot.own.total(), -hotspot.total, str(hotspot.key)))


def profile_of(view: View, sums: StackSums) -> Profile:
    """`sums` are those of Measure.CPU."""
    samples, sites, stacks = Counter[int](), view.sites, view.definitions.stacks
    for (stack, _), (count, _) in sums.result().items():
        samples[stack] += count
    paths: dict[str, Callable[[int], Sequence[Hashable]]] = {
        "op": lambda stack: [*reversed(stacks[stack].ops or ()), *filter(None, [stacks[stack].node])],
        "line": lambda stack: [sites.frame(stack), *sites.callers(stack)],
        "function": lambda stack: list(map(_function, sites.frames(stack))),
    }
    return Profile(sum(samples.values()), {name: _hotspots(samples, path) for name, path in paths.items()})
