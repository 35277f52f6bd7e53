"""Defines the names of tensors, and the module and the layer that follow from one."""

import itertools
import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

UNNAMED_PARAMETER = "[parameter]"
_SHARED = re.compile(r"\[\d+ tensors\]|.*\.\*", re.DOTALL)


class Part(NamedTuple):
    """Describes one of several named tensors that share a block."""

    name: str
    address: int  # Of its first element.
    bytes: int


def common_name(names: Sequence[str]) -> str:
    """Names a block that several tensors share, as those of a mapped checkpoint or a flat buffer do."""
    if len(set(names)) == 1:
        return names[0]
    columns = zip(*(name.split(".")[:-1] for name in names), strict=False)
    shared = [parts[0] for parts in itertools.takewhile(lambda parts: len(set(parts)) == 1, columns)]
    return ".".join([*shared, "*"]) if shared else f"[{len(set(names))} tensors]"


def is_common_name(name: str) -> bool:
    """Tells whether a name stands for several tensors."""
    return bool(_SHARED.fullmatch(name))


def divide(size: int, parts: Iterable[Part]) -> list[Part]:
    """Returns the parts among which a block's bytes can be shared out, or none if they claim more than it has.

    Tensors that view the same elements count once, under the first of their names.
    """
    distinct: dict[tuple[int, int], Part] = {}
    for part in parts:
        distinct.setdefault((part.address, part.bytes), part)
    sized = [part for part in distinct.values() if part.bytes > 0]
    return sized if sum(part.bytes for part in sized) <= size else []


def module_of(name: str | None) -> str | None:
    """Returns the module that owns a named tensor, or None if the name does not tell."""
    if not name or name.startswith("["):
        return None
    return name.partition(":")[0].removesuffix(".grad").rpartition(".")[0] or "[root]"


def layer_of(module: str | None) -> str | None:
    """Returns the outermost numbered module that contains a module, or else that module itself."""
    steps = (module or "").split(".")
    return next((".".join(steps[: at + 1]) for at, step in enumerate(steps) if step.isdigit()), module)
