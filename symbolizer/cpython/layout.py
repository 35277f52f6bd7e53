"""Holds struct offsets for each version, which scripts/generate-python-layouts takes from real headers."""

import functools
import json
from pathlib import Path


class Layout(dict[str, int]):
    def __init__(self, minor: int, offsets: dict[str, int]) -> None:
        super().__init__(offsets)
        self.minor = minor

    def first(self, *names: str) -> int:
        """Returns the offset of a member that was renamed or moved between versions."""
        return next(self[name] for name in names if name in self)


@functools.cache
def known_layouts() -> dict[int, Layout]:
    """Returns the layouts by minor version."""
    layouts = json.loads(Path(__file__).with_name("layouts.json").read_text())
    return {int(version[2:]): Layout(int(version[2:]), offsets) for version, offsets in layouts.items()}
