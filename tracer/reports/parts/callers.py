"""Builds trees of callers, for `report -g`."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field

from tracer.analysis.attribution.sites import Sites
from tracer.model.definitions import Frame
from tracer.reports.parts import text
from tracer.reports.parts.shared import Json, frame_json

_SMALLEST_BRANCH = 0.01
_DEEPEST_BRANCH = 300


@dataclass
class Caller:
    frame: Frame | None
    weight: int = 0
    callers: dict[str, "Caller"] = field(default_factory=dict)

    def _largest_first(self) -> list["Caller"]:
        return sorted(self.callers.values(), key=lambda caller: -caller.weight)

    def json(self, measure: str) -> list[Json]:
        return [frame_json(c.frame) | {measure: c.weight, "callers": c.json(measure)} for c in self._largest_first()]

    def lines(self, whole: int, indent: str = " " * 10) -> Iterator[str]:
        """Indents only a fork in the tree, as perf does."""
        callers = [caller for caller in self._largest_first() if caller.weight >= _SMALLEST_BRANCH * whole]
        for caller in callers:
            if caller.weight == self.weight:
                yield f"{indent}{text.place(caller.frame)}"
                yield from caller.lines(whole, indent)
            else:
                yield f"{indent}|--{text.share(caller.weight, whole)}-- {text.place(caller.frame)}"
                yield from caller.lines(whole, indent + ("    " if caller is callers[-1] else "|   "))


def caller_tree(sites: Sites, weights: Counter[int], with_site: bool) -> Caller:
    """Builds the tree from the site outwards, and through every frame where plumbing is shown."""
    root = Caller(None, weights.total())
    for stack, weight in weights.items():
        path: list[Frame | None] = [*(sites.frames(stack) if sites.plumbing else sites.callers(stack))]
        if with_site and not sites.plumbing:
            path.insert(0, sites.frame(stack))
        node = root
        for frame in path[:_DEEPEST_BRANCH]:
            node = node.callers.setdefault(text.place(frame), Caller(frame))
            node.weight += weight
    return root
