"""Joins the core's C files and those of every source into one text for bcc."""

import enum
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from probes import layouts
from probes.events import BLOCK_EVENT, EventType, c_type, declare_events

_HERE = Path(__file__).parent
# bcc refuses to compile without kernel headers, which many hosts lack. This tree stands in for them.
KERNEL_TREE = _HERE / "kernel"
COMPILED_FOLDER = _HERE / "compiled"
# The upper half of a 64-bit constant that stands for a host value. The lower half has the value's number.
PLACEHOLDER = 0x7E45_0FF5
_CORE_FILES = "core/common core/threads core/budget core/sampling core/lifecycle"
_STACK_FILES = "stacks/python stacks/native stacks/cache stacks/raw stacks/capture stacks/libraries"


@dataclass(frozen=True)
class Bpf:
    """Describes the kernel's side of a source."""

    files: tuple[str, ...] = ()  # Paths from probes/bpf/sources.
    uprobes: tuple[str, ...] = ()  # The programs that run at probe sites, with those that they tail-call.
    clock_programs: tuple[str, ...] = ()  # The same for perf events: clock samples and watchpoints.
    tracepoints: tuple[str, ...] = ()  # The same for raw tracepoints, which the source links itself.
    events: tuple[EventType, ...] = ()  # The types that the programs send.
    losses: tuple[str, ...] = ()  # What they count when they cannot send it: "ops" is COUNT_OPS in C.
    enums: tuple[type[enum.Enum], ...] = ()  # Domain.MALLOC is DOMAIN_MALLOC in C.


def _declare_struct(name: str, structs: Mapping[str, np.dtype[np.void]]) -> Iterator[str]:
    layout, names = structs[name], {nested: f"struct {known}" for known, nested in structs.items()}
    assert layout.fields is not None
    yield f"struct {name} {{"
    for member, (kind, *_) in layout.fields.items():
        if kind.kind == "S":
            yield f"    char {member}[{kind.itemsize}];"
        else:
            yield f"    {names.get(kind.base) or c_type(kind.base)} {member}{''.join(f'[{n}]' for n in kind.shape)};"
    yield f'}};\n_Static_assert(sizeof(struct {name}) == {layout.itemsize}, "{name}");'
    for member, (_, offset, *_) in layout.fields.items():
        yield f'_Static_assert(__builtin_offsetof(struct {name}, {member}) == {offset}, "{member}");'


class Assembly:
    """Every part is compiled, and only the `wanted` ones have their programs loaded."""

    def __init__(self, parts: Sequence[Bpf], wanted: Sequence[Bpf]) -> None:
        self._parts = parts
        self.wanted = wanted
        # The places in these two lists are the numbers that the programs use.
        self.event_types = [BLOCK_EVENT, *(each for part in parts for each in part.events)]
        self.losses = ["stacks", *(name for part in parts for name in part.losses)]

    def text(self, prelude: str, host_values: Sequence[str]) -> str:
        """`prelude` describes the architecture's registers. `host_values` become macros that are patched at load."""
        declared = {name: value for name, value in vars(layouts).items() if not name.startswith("_")}
        constants = {name: value for name, value in declared.items() if type(value) is int}
        constants |= {"COUNTERS": len(self.losses)}
        lines = [prelude, *(f"#define {name} {value}ULL" for name, value in constants.items())]
        lines += [f"#define {name} HOST_VALUE({PLACEHOLDER << 32 | at:#x})" for at, name in enumerate(host_values)]
        lines += [f"#define COUNT_{name.upper()} {number}" for number, name in enumerate(self.losses)]
        for members in (*declared.values(), *(each for part in self._parts for each in part.enums)):
            if isinstance(members, type) and issubclass(members, enum.Enum):
                lines += [f"#define {members.__name__.upper()}_{each.name} {each.value}" for each in members]
        structs = {name.lower(): value for name, value in declared.items() if isinstance(value, np.dtype)}
        lines += [*declare_events(self.event_types), *(line for s in structs for line in _declare_struct(s, structs))]
        # bcc rewrites map calls in the main file only, so the files are joined and not included.
        lines += [(_HERE / f"bpf/{name}.c").read_text() for name in f"{_CORE_FILES} {_STACK_FILES}".split()]
        lines += [(_HERE / "bpf/sources" / name).read_text() for part in self._parts for name in part.files]
        return "\n".join(lines)
