"""Finds every live storage of a process by scanning its heap for the objects themselves."""

import bisect
import contextlib
import itertools
import struct
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field

import numpy as np

from probes.layouts import share_of
from symbolizer.memory import Read, Unreadable
from tracer.failures import Failure, survived
from tracer.model.census import Census, Storage
from tracer.model.codes import Provider
from tracer.model.devices import CPU
from tracer.model.names import common_name, divide
from tracer.target.process.glibc import chunk_size
from tracer.target.process.heap_walk import inside_blocks
from tracer.target.process.live import FIND_THE_PID, LiveProcess
from tracer.target.process.live_memory import LiveMemory
from tracer.target.process.memory_copy import MemoryCopy, could_be_pointer
from tracer.target.process.pages import Pages, Words
from tracer.target.pytorch.extents import part_of
from tracer.target.pytorch.layout import (
    STORAGE_WORDS,
    TENSOR_WORDS,
    StorageObject,
    TensorLayout,
    TensorObject,
    find_vtables,
    has_wrapper,
    is_referenced,
    wrapped_pointer,
)
from tracer.target.pytorch.naming import Gradients, Names, find_names, gradients_of

MAX_OBJECTS = 20_000_000
_WRAPPER_WORDS = 14  # A storage has its Python object within this many words.
_EXITED = "the process exited before it was read"


@dataclass
class Inventory:
    """Holds a census, with the objects that it was made from."""

    census: Census
    layout: TensorLayout
    read: Read
    objects: dict[int, StorageObject] = field(default_factory=dict)
    tensors: dict[int, TensorObject] = field(default_factory=dict)
    gradients: Gradients = field(default_factory=dict)

    def storage_of(self, found: StorageObject) -> Storage | None:
        storages = self.census.storages
        at = bisect.bisect_right(storages, (found.device, found.data), key=lambda each: (each.device, each.address))
        if at and (near := storages[at - 1]).device == found.device:
            return near if found.data + found.bytes <= near.address + near.bytes else None
        return None

    def apply(self, names: Names) -> None:
        """Names a tensor only if it still views what it did, as its address may have passed to another since."""
        named: dict[int, tuple[Storage, dict[int, str]]] = {}
        for (address, data), name, category in names.sightings(self.read, self.gradients):
            found = self.objects.get(self.tensors[address].storage) if address in self.tensors else None
            storage = self.storage_of(found) if found and found.data == data else None
            if storage:
                named.setdefault(id(storage), (storage, {}))[1][address] = name
                storage.category = storage.category or category
        for storage, own in named.values():
            storage.name = common_name(list(own.values()))
            if len(own) > 1:
                parts = (part_of(self.read, address, self.layout.sizes, name) for address, name in own.items())
                storage.parts = divide(storage.bytes, parts)


def _occurrences(
    pages: Pages, wanted: Words, stride: int, stop: Callable[[], bool]
) -> Iterator[tuple[int, Words, Words]]:
    """Yields the address, the words and the matches of each piece of the heap that has any of the sorted values."""
    lowest, span = wanted[0], wanted[-1] - wanted[0]
    for address, words in pages.heap():
        if stop():
            return
        near = np.flatnonzero(words[::stride] - lowest <= span) * stride
        if len(near := near[wanted[np.searchsorted(wanted, words[near])] == words[near]]):
            yield address, words, near.astype(np.uint64)


def _candidates(pages: Pages, layout: TensorLayout, stop: Callable[[], bool]) -> tuple[Words, Words]:
    """Finds addresses that begin with a vtable and a count of references, and the words there."""
    vtables = np.array(sorted(layout.storage_vtables | layout.tensor_vtables), np.uint64)
    addresses, rows, count = [np.zeros(0, np.uint64)], [np.zeros((0, TENSOR_WORDS), np.uint64)], 0
    # Every allocator aligns objects of this size to two words.
    for start, words, found in _occurrences(pages, vtables, 2, stop):
        if found[-1] + TENSOR_WORDS > len(words):
            words = np.append(words, np.frombuffer(pages.read(start + 8 * len(words), 8 * TENSOR_WORDS), np.uint64))
        found = found[is_referenced(words[found + 1])]
        addresses.append(start + 8 * found)
        rows.append(words[found[:, None] + np.arange(TENSOR_WORDS, dtype=np.uint64)])
        if (count := count + len(found)) > MAX_OBJECTS:
            break
    return np.concatenate(addresses), np.concatenate(rows)


class _Spans:
    """Covers tensor data, in which nothing is an object however much it looks like one."""

    def __init__(self, storages: Iterable[StorageObject]) -> None:
        spans = sorted((each.data, each.data + each.bytes) for each in storages if each.device == CPU)
        self._starts = np.array([0, *(start for start, _ in spans)], np.uint64)
        self._ends = np.maximum.accumulate(np.array([0, *(min(end, 1 << 63) for _, end in spans)], np.uint64))

    def exclude(self, addresses: Iterable[int]) -> list[int]:
        array = np.fromiter(addresses, np.uint64)
        outside: list[int] = array[array >= self._ends[np.searchsorted(self._starts, array, "right") - 1]].tolist()
        return outside


def _pointed_to(pages: Pages, addresses: set[int], data: _Spans, stop: Callable[[], bool]) -> set[int]:
    found: set[int] = set()
    for start, words, places in _occurrences(pages, np.array(sorted(addresses), np.uint64), 1, stop):
        found.update(int(words[(place - start) // 8]) for place in data.exclude((start + 8 * places).tolist()))
    return found


def _wraps(memory: MemoryCopy, python: int, address: int) -> bool:
    return could_be_pointer(python) and wrapped_pointer(memory.read, python) == address


def _without_copied_tensors(memory: MemoryCopy, tensors: dict[int, TensorObject]) -> dict[int, TensorObject]:
    """A tensor and its Python object point at each other. That of a copy points at the original, or is gone."""
    copies = {address for address, each in tensors.items() if each.python and not _wraps(memory, each.python, address)}
    # If none agrees, this build keeps something else in that word.
    if len(copies) == sum(bool(each.python) for each in tensors.values()):
        return tensors
    return {address: each for address, each in tensors.items() if address not in copies}


def _without_copied_storages(
    memory: MemoryCopy, doubtful: set[int], certain: set[int], data: _Spans, stop: Callable[[], bool]
) -> set[int]:
    """A storage that no tensor views needs an owner. A word that points at it proves little, as it may be stale."""
    wrapped, others = set(), set()
    for address in doubtful:
        words = struct.unpack(f"{_WRAPPER_WORDS}Q", memory.read(address, 8 * _WRAPPER_WORDS))
        if any(_wraps(memory, word & ~1, address) for word in words[STORAGE_WORDS - 1 :]):
            wrapped.add(address)
        elif not has_wrapper(words[1]):
            others.add(address)
    pages, certain = memory.pages, certain | wrapped
    sizes = [chunk_size(pages, address) for address in itertools.islice(certain, 8)]
    if sizes and all(sizes):
        others = {address for address in others if 0 < chunk_size(pages, address) <= max(sizes) + 16}
        others -= inside_blocks(pages, others, certain)
    return wrapped | (_pointed_to(pages, others, data, stop) if others else set())


def as_storage(pages: Pages, found: StorageObject) -> Storage:
    deleter, mapping = pages.mapping_at(found.deleter), pages.mapping_at(found.data)
    in_c10 = deleter is not None and deleter.name.startswith("libc10.so")
    if found.context == found.data and (in_c10 or found.device != CPU):
        return Storage(found.data, found.bytes, found.device, Provider.ALLOCATOR)
    by_torch = deleter is not None and deleter.name.startswith(("libtorch_cpu", "libshm"))
    if by_torch and found.device == CPU and mapping and mapping.file[1]:
        return Storage(found.data, found.bytes, CPU, Provider.SHARED, share=share_of(*mapping.file))
    return Storage(found.data, found.bytes, found.device, Provider.WRAPPED)


def _merged(pages: Pages, objects: Iterable[StorageObject]) -> list[Storage]:
    merged: list[Storage] = []
    for found in sorted(objects, key=lambda each: (each.device, each.data, -each.bytes)):
        new, last = as_storage(pages, found), merged[-1] if merged else None
        new.owner = found.address
        if last is None or last.device != new.device or last.address + last.bytes <= new.address:
            merged.append(new)
        else:
            last.bytes = max(last.bytes, new.address + new.bytes - last.address)
            if new.source < last.source and new.address == last.address:
                last.source, last.share = new.source, new.share
    return merged


def take_inventory(pages: Pages, stop: Callable[[], bool] = lambda: False) -> Inventory:
    began, process = time.monotonic(), pages.process
    layout = TensorLayout(*find_vtables(pages))
    inventory = Inventory(Census(process.pid), layout, process.read)
    warnings = inventory.census.warnings
    if not layout.storage_vtables:
        if process.has_memory:
            raise Failure(f"process {process.pid} has not loaded PyTorch", FIND_THE_PID)
        warnings.append(_EXITED)
        return inventory
    addresses, rows = _candidates(pages, layout, stop)
    inventory.census.scanned_bytes, inventory.census.seconds = pages.scanned_bytes, time.monotonic() - began
    is_storage = np.isin(rows[:, 0], np.array(list(layout.storage_vtables), np.uint64))
    if not layout.discover(pages, rows[is_storage][:1000, :STORAGE_WORDS].tolist(), rows[~is_storage][:1000].tolist()):
        raise Failure("this build of PyTorch lays storages out in an unknown way", "See docs/limits.md.")

    # Read again, all within a moment: what has been freed since the scan passed it drops out.
    read = (layout.read_storage(process.read, address) for address in addresses[is_storage].tolist())
    objects = {each.address: each for each in read if each}
    genuine = pages.is_code(np.array([each.deleter for each in objects.values()], np.uint64))
    objects = {address: each for (address, each), ok in zip(objects.items(), genuine, strict=True) if ok}
    read_tensors = (layout.read_tensor(process.read, address) for address in addresses[~is_storage].tolist())
    memory = LiveMemory(pages)
    tensors = _without_copied_tensors(memory, {each.address: each for each in read_tensors if each})
    inventory.gradients = gradients_of(process.read, [address for address, each in tensors.items() if each.autograd])
    viewed = {tensor.storage for tensor in tensors.values()}
    data = _Spans(each for address, each in objects.items() if address in viewed)
    inventory.tensors = {address: tensors[address] for address in data.exclude(tensors)}
    objects = {address: objects[address] for address in data.exclude(objects)}
    viewed = objects.keys() & {tensor.storage for tensor in inventory.tensors.values()}
    genuine_unviewed = _without_copied_storages(memory, objects.keys() - viewed, viewed, data, stop)
    objects = {address: objects[address] for address in viewed | genuine_unviewed}
    inventory.objects, inventory.census.tensors = objects, list(inventory.tensors)
    inventory.census.storages = _merged(pages, objects.values())
    for tensor in inventory.tensors.values():
        if tensor.storage in objects and (storage := inventory.storage_of(objects[tensor.storage])):
            storage.tensors.append((tensor.shape, tensor.dtype))

    problems = {
        "the process exited while it was read": not process.has_memory,
        "the scan was cut short": stop() or len(addresses) > MAX_OBJECTS,
        "this build of PyTorch lays shapes out in an unknown way": layout.sizes is None and len(tensors) > 3,
    }
    warnings += [problem for problem, arose in problems.items() if arose]
    warnings += filter(None, [pages.residency.problem])
    return inventory


def take_census(process: LiveProcess, stop: Callable[[], bool] = lambda: False) -> Census:
    with survived("take a census", Unreadable), contextlib.closing(Pages(process)) as pages:
        return take_inventory(pages, stop).census
    return Census(process.pid, warnings=[_EXITED])


def own_census(process: LiveProcess, is_own: Callable[[Storage], bool]) -> Census:
    """Lists the storages that count as the process's own, with their names."""
    with survived("take a census", Unreadable), contextlib.closing(Pages(process)) as pages:
        inventory = take_inventory(pages)
        if own := list(filter(is_own, inventory.census.storages)):
            inventory.apply(find_names(pages))
        inventory.census.storages = own
        return inventory.census
    return Census(process.pid, warnings=[_EXITED])
