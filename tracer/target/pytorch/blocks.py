"""Works out the blocks of memory behind StorageImpls: who provided each, and which of them overlap."""

import itertools
from collections.abc import Iterator

import numpy as np

from probes.layouts import share_of
from tracer.model.codes import Domain, Provider
from tracer.model.devices import CPU
from tracer.model.storages import STORAGE
from tracer.model.tables import Integers, Mask, Table, project, where
from tracer.target.process.pages import Pages
from tracer.target.pytorch.cuda.storages import pinned_size


def _freed_by(pages: Pages, objects: Table, *libraries: str) -> Mask:
    """Marks the storages whose deleters are in one of some libraries."""
    spans = np.array([(each.start, each.end) for each in pages.code if each.name.startswith(libraries)], np.uint64)
    return np.searchsorted(spans.ravel(), objects["deleter"], "right") % 2 == 1


def blocks_of(pages: Pages, objects: Table) -> Table:
    """Returns a row of STORAGE for each of STORAGE_OBJECT."""
    rows = project(objects, STORAGE, address=objects["data"], owner=objects["address"], is_own=True)
    in_c10, on_cpu = _freed_by(pages, objects, "libc10.so"), objects["device"] == CPU
    is_allocated = (objects["context"] == objects["data"]) & (in_c10 | ~on_cpu)
    rows["source"] = np.where(is_allocated, Provider.ALLOCATOR, Provider.WRAPPED)
    # The outputs of CUDA graphs have no context, and IPC's storages have one of their own kind.
    rows["is_borrowed"] = ~is_allocated & ~on_cpu & ~(in_c10 & (objects["context"] != 0))
    for at in np.flatnonzero(on_cpu & _freed_by(pages, objects, "libtorch_cuda", "libtorch_hip")).tolist():
        context, data, asked = (objects[name].item(at) for name in ("context", "data", "bytes"))
        if size := pinned_size(pages.read, context, data, asked):
            row = rows[at]
            row["bytes"], row["padding"] = size, size - asked
            row["source"], row["domain"] = Provider.ALLOCATOR, Domain.PINNED
    for at in np.flatnonzero(on_cpu & _freed_by(pages, objects, "libtorch_cpu", "libshm")).tolist():
        if (mapping := pages.mapping_at(objects["data"].item(at))) and mapping.file[1]:
            rows["source"][at], rows["share"][at] = Provider.SHARED, share_of(*mapping.file)
    return rows


def _devices(rows: Table) -> Iterator[slice]:
    """Yields the part that each device has of a table that is sorted by them."""
    edges = np.flatnonzero(np.diff(rows["device"].astype(np.int32), prepend=-1, append=-1))
    return itertools.starmap(slice, itertools.pairwise(edges.tolist()))


def merged(rows: Table) -> Table:
    """Sorts blocks by device and address, and makes one of those that overlap."""
    rows = rows.take(np.lexsort((-rows["bytes"], rows["address"], rows["device"])))
    starts, is_first = rows["address"], np.ones(len(rows), bool)
    ends = starts + rows["bytes"].view(np.uint64)
    for part in _devices(rows):
        np.maximum.accumulate(ends[part], out=ends[part])
        is_first[part][1:] = starts[part][1:] >= ends[part][:-1]
    if is_first.all():
        return rows
    blocks, block_of = where(rows, is_first), np.cumsum(is_first) - 1
    blocks["bytes"] = ends[np.roll(is_first, -1)] - blocks["address"]
    # A wrapper of a whole block may come before the storage that owns it.
    is_owner = (rows["source"] < blocks["source"][block_of]) & (starts == blocks["address"][block_of])
    for at in np.flatnonzero(is_owner).tolist():
        if rows["source"][at] < (block := blocks[block_of[at]])["source"]:
            for name in ("source", "share", "domain"):
                block[name] = rows[name][at]
    return blocks


def places_of(objects: Table, blocks: Table) -> Integers:
    """Returns the index of the merged block that has all of each storage, or -1."""
    places = np.full(len(objects), -1)
    for part in _devices(blocks):
        own, chosen = blocks[part], np.flatnonzero(objects["device"] == blocks["device"][part.start])
        data = objects["data"][chosen]
        at = np.searchsorted(own["address"], data, "right") - 1
        fits = data + objects["bytes"][chosen] <= own["address"][at] + own["bytes"][at].view(np.uint64)
        places[chosen] = np.where((at >= 0) & fits, part.start + at, -1)
    return places
