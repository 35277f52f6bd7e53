"""Joins the core's C files and those of every source into one text for bcc."""

import enum
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from probes import layouts
from probes.events import BLOCK_EVENT, EventType, c_type, declare_events

_HERE = Path(__file__).parent
# bcc refuses to compile without kernel headers, which many hosts lack. This tree stands in for them.
KERNEL_TREE = _HERE / "kernel"
COMPILED_FOLDER = _HERE / "compiled"
# The upper half of a 64-bit constant that stands for a host value. The lower half has the value's number.
PLACEHOLDER = 0x7E45_0FF5
# Each file may use what the ones before it define.
_CORE_FILES = ("common.c", "threads.c", "budget.c", "sampling.c", "lifecycle.c")
_STACK_FILES = ("python.c", "native.c", "cache.c", "raw.c", "capture.c", "libraries.c")
# The integers, enums and structs among these are declared in C.
_LAYOUTS: dict[str, Any] = {name: value for name, value in vars(layouts).items() if not name.startswith("_")}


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
    """Declares a struct in C, with assertions that the compiler lays it out as NumPy does."""
    layout = structs[name]
    struct_types = {each: f"struct {struct_name}" for struct_name, each in structs.items()}
    assert layout.fields is not None
    yield f"struct {name} {{"
    for member, (kind, *_) in layout.fields.items():
        if kind.kind == "S":
            yield f"    char {member}[{kind.itemsize}];"
        else:
            dimensions = "".join(f"[{length}]" for length in kind.shape)
            yield f"    {struct_types.get(kind.base) or c_type(kind.base)} {member}{dimensions};"
    yield f'}};\n_Static_assert(sizeof(struct {name}) == {layout.itemsize}, "{name}");'
    for member, (_, offset, *_) in layout.fields.items():
        yield f'_Static_assert(__builtin_offsetof(struct {name}, {member}) == {offset}, "{member}");'


class Assembly:
    """Holds the kernel's side of all sources. Every part is compiled, but only the `wanted` ones are loaded."""

    def __init__(self, parts: Sequence[Bpf], wanted: Sequence[Bpf]) -> None:
        self._parts = parts
        self.wanted = wanted
        # The places in these two lists are the numbers that the programs use.
        self.event_types = [BLOCK_EVENT, *(each for part in parts for each in part.events)]
        self.losses = ["stacks", *(name for part in parts for name in part.losses)]

    def text(self, prelude: str, host_values: Sequence[str]) -> str:
        """Returns the C source: the generated declarations, and then the files.

        `prelude` describes the architecture's registers. `host_values` become macros that are patched at load.
        """
        lines = [prelude, *self._macros(host_values), *declare_events(self.event_types)]
        structs = {name.lower(): value for name, value in _LAYOUTS.items() if isinstance(value, np.dtype)}
        for name in structs:
            lines += _declare_struct(name, structs)
        # bcc rewrites map calls in the main file only, so the files are joined and not included.
        lines += [path.read_text() for path in self._files()]
        return "\n".join(lines)

    def _macros(self, host_values: Sequence[str]) -> Iterator[str]:
        constants = {name: value for name, value in _LAYOUTS.items() if type(value) is int}
        constants["COUNTERS"] = len(self.losses)
        for name, value in constants.items():
            yield f"#define {name} {value}ULL"
        for number, name in enumerate(host_values):
            yield f"#define {name} HOST_VALUE({PLACEHOLDER << 32 | number:#x})"
        for number, name in enumerate(self.losses):
            yield f"#define COUNT_{name.upper()} {number}"
        enums = [each for each in _LAYOUTS.values() if isinstance(each, type) and issubclass(each, enum.Enum)]
        enums += [each for part in self._parts for each in part.enums]
        for members in enums:
            for member in members:
                yield f"#define {members.__name__.upper()}_{member.name} {member.value}"

    def _files(self) -> list[Path]:
        return [
            *(_HERE / "bpf/core" / name for name in _CORE_FILES),
            *(_HERE / "bpf/stacks" / name for name in _STACK_FILES),
            *(_HERE / "bpf/sources" / name for part in self._parts for name in part.files),
        ]
