"""The line to which an allocation is charged."""

import numpy as np

from tracer.model.definitions import Definitions, Frame, Origin, Stack

_SITE_ORIGINS = (Origin.USER, Origin.PACKAGE)
_FALLBACK_ORIGINS = (Origin.TORCH, Origin.STDLIB)


class Sites:
    def __init__(self, definitions: Definitions) -> None:
        self._definitions = definitions
        self.all: list[Frame | None] = []
        numbers: dict[tuple[str | None, int | None] | None, int] = {}
        of_stack = []
        for stack in definitions.stacks:
            frame = self._innermost(stack, _SITE_ORIGINS) or self._innermost(stack, _FALLBACK_ORIGINS)
            place = (frame.file, frame.line) if frame else None
            if place not in numbers:
                numbers[place] = len(self.all)
                self.all.append(frame)
            of_stack.append(numbers[place])
        # From a stack's number to an index into `all`, where None stands for having no Python frames.
        self.of_stack = np.array(of_stack, np.int64)

    def _innermost(self, stack: Stack, origins: tuple[Origin, ...]) -> Frame | None:
        frames = self._definitions.frames
        return next((frames[number] for number in stack.frames if frames[number].origin in origins), None)

    def frame(self, stack: int) -> Frame | None:
        return self.all[self.of_stack[stack]]

    def caller(self, stack: int) -> Frame | None:
        """The user's own line, where the site is inside a package."""
        site = self.frame(stack)
        if site is None or site.origin == Origin.USER:
            return None
        return self._innermost(self._definitions.stacks[stack], (Origin.USER,))

    def callers(self, stack: int) -> list[Frame]:
        """The frames outside the site, innermost first, without torch's and the standard library's."""
        frames = [self._definitions.frames[number] for number in self._definitions.stacks[stack].frames]
        return [frame for frame in frames if frame.origin in _SITE_ORIGINS][1:]
