"""Finds what holds each storage: the shortest path to it from a root that a person knows."""

import contextlib

from symbolizer.memory import Unreadable
from tracer.model.census import Hold, Holders
from tracer.model.storages import OwnershipTest, owns_all
from tracer.target.holders.claims import Claims
from tracer.target.holders.stages import NO_HOLDER, Stages
from tracer.target.objects.paths import Path
from tracer.target.objects.types import Types
from tracer.target.process.interpreter import UnknownPython, find_interpreter
from tracer.target.process.live import LiveProcess
from tracer.target.process.memory_copy import MemoryCopy
from tracer.target.process.pages import Pages
from tracer.target.pytorch.census import Inventory

_NO_STORAGE = "[no tensor, such as a workspace of cuBLAS]"


def find_holders(process: LiveProcess, is_own: OwnershipTest = owns_all) -> Holders:
    try:
        pages = Pages(process)
    except Unreadable:
        return Holders(process.pid, warnings=["the process exited before it was read"])
    with contextlib.closing(pages):
        inventory, memory = Inventory(pages, is_own), MemoryCopy(pages)
        claims, objects, warnings = Claims(inventory, memory), 0, inventory.census.warnings
        storages = inventory.census.storages
        if storages and not storages.rows["is_own"].any():
            # A forked worker that has only what it inherited is not worth the search.
            return Holders(process.pid, warnings=warnings)
        python = None
        try:
            python = find_interpreter(process, pages.mappings)
        except UnknownPython as error:
            warnings.append(f"{error}, so no holder can be named")
        if python:
            stages = Stages(Types(memory, python), claims)
            warnings += stages.run()
            objects = len(stages.graph.addresses)
        else:
            claims.add_rest(set(inventory.objects), Path(Hold.NONE, NO_HOLDER, NO_HOLDER))
        claims.add_bare_blocks(Path(Hold.NATIVE, _NO_STORAGE, _NO_STORAGE))
    if claims.autograd.is_cut_short:
        warnings.append("the autograd graphs are too large to follow to their ends")
    if not process.has_memory:
        warnings = ["the process exited while it was read"]
    for path, holder in claims.holders.items():
        holder.path = str(path)
    holders = sorted(claims.holders.values(), key=lambda holder: -holder.bytes)
    return Holders(process.pid, holders, objects, inventory.census.gpus, warnings)
