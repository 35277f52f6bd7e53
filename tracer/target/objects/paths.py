"""Keeps retention paths as a tree, in which like paths are one."""

from dataclasses import dataclass, field

from tracer.model.census import Hold

_MAX_STEPS = 24
_MAX_REPEATS = 3


@dataclass(eq=False, slots=True)
class Path:
    kind: Hold
    folded: str
    exact: str | None  # None once paths with different steps have met here.
    parent: "Path | None" = None
    steps: int = 0
    repeats: int = 1
    goes_on: bool = False
    nodes: int = 0  # For the last step into an autograd graph, the nodes that were walked.
    children: dict[str, "Path"] = field(default_factory=dict)

    def then(self, folded: str, exact: str | None = None) -> "Path":
        if not folded:
            return self
        repeats = self.repeats + 1 if folded == self.folded else 1
        if repeats > _MAX_REPEATS or (self.steps >= _MAX_STEPS and not folded.startswith(" ->")):
            self.goes_on = True
            return self
        if folded not in self.children:
            self.children[folded] = Path(self.kind, folded, exact or folded, self, self.steps + 1, repeats)
        child = self.children[folded]
        if child.exact != (exact or folded):
            child.exact = None
        return child

    def __str__(self) -> str:
        nodes = f" -> {self.nodes:,} node{'s' if self.nodes > 1 else ''}" if self.nodes else ""
        return f"{self.parent or ''}{self.exact or self.folded}{'...' if self.goes_on else ''}{nodes}"
