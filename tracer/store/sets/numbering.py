"""Gives the frames, stacks, processes and rows of several recordings one set of numbers and one clock."""

import dataclasses
from collections.abc import Hashable, Iterable
from typing import Generic, TypeVar

import numpy as np

from tracer.failures import Failure
from tracer.model.definitions import Definitions, Process
from tracer.model.schema import OPEN, SCHEMA, TIME_ROLES, Role
from tracer.model.tables import Table

# The IDs of the Nth recording begin at N times this, so that a person can read them.
IDS_PER_RECORDING = 10**13
# Odd, so multiplying by it permutes the 32-bit numbers and leaves 0 alone.
_SCRAMBLER = 0x9E3779B1

Item = TypeVar("Item", bound=Hashable)


class _Distinct(Generic[Item]):
    """Appends to a list the items that it lacks."""

    def __init__(self, items: list[Item]) -> None:
        self._items = items
        self._numbers = {item: number for number, item in enumerate(items)}

    def numbers(self, items: Iterable[Item]) -> list[int]:
        found = []
        for item in items:
            found.append(self._numbers.setdefault(item, len(self._items)))
            if found[-1] == len(self._items):
                self._items.append(item)
        return found


@dataclasses.dataclass
class Renumbering:
    """Converts one recording's numbers and times to the common ones."""

    shift_ns: int
    first_id: int
    boot: int
    processes: dict[int, int]
    indices: dict[Role, list[int]]

    def __post_init__(self) -> None:
        self._indices = {role: np.array(numbers, np.uint32) for role, numbers in self.indices.items()}
        self._processes = np.array(sorted(self.processes.items()), np.uint32).reshape(-1, 2).T.copy()

    def apply(self, table: str, rows: Table) -> None:
        for column in SCHEMA[table]:
            values = rows[column.name]
            if column.role in (Role.ID, Role.BLOCK):
                if not 0 <= values.min(initial=0) <= values.max(initial=0) < IDS_PER_RECORDING:
                    raise Failure("a trace has IDs too large to be read with others", "Read them one at a time.")
                np.add(values, self.first_id, out=values, where=values != 0)
            elif column.role in TIME_ROLES and self.shift_ns:
                np.add(values, self.shift_ns, out=values, where=values != OPEN)
            elif column.role in self._indices:
                values[:] = self._indices[column.role][values]
            elif column.role is Role.PROCESS:
                values[:] = self._processes[1][np.searchsorted(self._processes[0], values)]
            elif column.role is Role.SHARE and self.boot:
                # It is made from an inode's number, which means nothing on another host.
                values *= np.uint32(pow(_SCRAMBLER, self.boot, 1 << 32))


class Numbering:
    """Gives like frames, stacks, names and signatures one number. Processes never do."""

    def __init__(self, common: Definitions) -> None:
        self._common = common
        self._frames, self._stacks = _Distinct(common.frames), _Distinct(common.stacks)
        self._names, self._signatures = _Distinct(common.names), _Distinct(common.signatures)
        self._recordings = 0

    def add(self, own: Definitions, shift_ns: int, boot: int) -> Renumbering:
        common = self._common
        frames, names = self._frames.numbers(own.frames), self._names.numbers(own.names)
        stacks = self._stacks.numbers(
            dataclasses.replace(stack, frames=tuple(map(frames.__getitem__, stack.frames)), module=names[stack.module])
            for stack in own.stacks
        )
        processes = {old: new for new, old in enumerate(sorted(own.processes), len(common.processes) + 1)}
        common.processes |= {new: _shifted(own.processes[old], shift_ns) for old, new in processes.items()}
        common.threads |= {(processes[old], tid): name for (old, tid), name in own.threads.items() if old in processes}
        common.holdings += [
            dataclasses.replace(each, process=processes[each.process], stack=stacks[each.stack])
            for each in own.holdings
            if each.process in processes
        ]
        common.containers += [
            dataclasses.replace(each, process=processes[each.process])
            for each in own.containers
            if each.process in processes
        ]
        indices = {Role.STACK: stacks, Role.NAME: names, Role.SIGNATURE: self._signatures.numbers(own.signatures)}
        self._recordings += 1
        return Renumbering(shift_ns, (self._recordings - 1) * IDS_PER_RECORDING, boot, processes, indices)


def _shifted(process: Process, shift_ns: int) -> Process:
    values = dataclasses.asdict(process)
    times = {name: value for name, value in values.items() if name.endswith("_ns") and value is not None}
    return dataclasses.replace(process, **{name: value + shift_ns for name, value in times.items()})
