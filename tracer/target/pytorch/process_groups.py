"""Reads a process's rank and its process groups from torch.distributed, as a spawned rank has no RANK variable."""

import contextlib
from dataclasses import dataclass

from symbolizer.memory import Unreadable
from tracer.failures import survived
from tracer.target.objects.attributes import attributes_of, items_of, module_attributes, small_int
from tracer.target.objects.types import Types
from tracer.target.process.interpreter import Interpreter
from tracer.target.process.live import LiveProcess
from tracer.target.process.memory_copy import MemoryCopy
from tracer.target.process.pages import Pages

_MODULE = "torch.distributed.distributed_c10d"
_WRAPPED_POINTER = 16  # In a pybind11 instance.
# c10d::ProcessGroup has `rank_` and `size_` side by side, after its reference counts and its store.
_RANK_OFFSETS = range(16, 64, 8)
_MAX_GROUPS = 1024


@dataclass(frozen=True)
class Membership:
    rank: int
    groups: dict[str, list[int]]  # The ranks of each group that it is in, by the group's name.


def _read(types: Types) -> Membership | None:
    module = module_attributes(types, _MODULE)
    default = attributes_of(types, module.get("_world", 0)).get("_default_pg", 0)
    names, members = map(dict, items_of(types, [module.get("_pg_names", 0), module.get("_pg_group_ranks", 0)]))
    if default not in members:
        return None
    groups = [each for each in members if each in names][:_MAX_GROUPS]
    tables = items_of(types, [members[each] for each in groups])
    ranks = {each: [small_int(types, key) for key, _ in table] for each, table in zip(groups, tables, strict=True)}
    start, size = types.memory.word(default + _WRAPPED_POINTER), len(ranks.get(default, ()))
    for found_size, rank in (divmod(types.memory.word(start + offset), 1 << 32) for offset in _RANK_OFFSETS):
        if found_size == size > rank:
            return Membership(rank, {types.string(names[each]) or "": ranks[each] for each in groups})
    return None


def read_membership(process: LiveProcess, python: Interpreter) -> Membership | None:
    """Returns None for a process that has no default group."""
    with survived("read a process's groups", Unreadable), contextlib.closing(Pages(process)) as pages:
        return _read(Types(MemoryCopy(pages), python))
    return None
