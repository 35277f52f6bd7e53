"""The BPF programs, as one C text for bcc."""

import re
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path

import numpy as np

from probes import layouts

_HERE = Path(__file__).parent
# bcc refuses to compile without kernel headers, which many hosts lack. This tree stands in for them.
KERNEL_TREE = _HERE / "kernel"
# bcc rewrites map calls in the main file only, so these are joined and not included.
_FILES = (
    "core/common",
    "core/threads",
    "core/budget",
    "core/sampling",
    "stacks/python",
    "stacks/native",
    "stacks/cache",
    "stacks/raw",
    "stacks/capture",
    "sources/tensors",
    "sources/inputs",
    "sources/ops",
    "sources/shared",
    "sources/wrapping",
    "sources/allocator",
    "core/lifecycle",
    "stacks/libraries",
    "sources/sampler",
)


def _declare_struct(name: str, layout: np.dtype[np.void]) -> Iterator[str]:
    names = {nested: f"struct {known}" for known, nested in layouts.STRUCTS.items()}
    assert layout.fields is not None
    yield f"struct {name} {{"
    for field, (kind, *_) in layout.fields.items():
        if kind.kind == "S":
            yield f"    char {field}[{kind.itemsize}];"
        else:
            element = names.get(kind.base) or f"{kind.base.kind.replace('i', 's')}{kind.base.itemsize * 8}"
            yield f"    {element} {field}{''.join(f'[{count}]' for count in kind.shape)};"
    yield "};"
    yield f'_Static_assert(sizeof(struct {name}) == {layout.itemsize}, "{name}");'
    for field, (_, offset, *_) in layout.fields.items():
        yield f'_Static_assert(__builtin_offsetof(struct {name}, {field}) == {offset}, "{field}");'


def source(prelude: str, settings: Mapping[str, int], left_out: Collection[str] = ()) -> str:
    """`prelude` describes the architecture's registers; `settings` become macros. `left_out` names programs."""
    lines = [prelude]
    lines += [f"#define {name} {value}ULL" for name, value in (layouts.CONSTANTS | dict(settings)).items()]
    for prefix, members in layouts.ENUMS.items():
        lines += [f"#define {prefix}_{member.name} {member.value}" for member in members]
    for name, layout in layouts.STRUCTS.items():
        lines += _declare_struct(name, layout)
    lines += [(_HERE / "bpf" / f"{name}.c").read_text() for name in _FILES]
    # A static function that nothing calls costs no compile time.
    return re.sub(r"(?m)^int (\w+)\(", lambda m: "INLINE " * (m[1] in left_out) + m[0], "\n".join(lines))
