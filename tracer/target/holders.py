"""Finds what holds each storage: the shortest path to it from a root that a person knows."""

import contextlib
import struct
from collections import deque
from collections.abc import Callable

import numpy as np

from symbolizer.memory import Unreadable, word
from tracer.failures import survived
from tracer.model.census import Hold, Holder, Holders, Storage
from tracer.model.codes import Provider
from tracer.model.definitions import Origin
from tracer.target.objects.frames import running_frames
from tracer.target.objects.graph import Graph
from tracer.target.objects.labels import GLOBALS
from tracer.target.objects.paths import Path
from tracer.target.objects.search import Search
from tracer.target.objects.types import Form, Types
from tracer.target.process.interpreter import UnknownPython, find_interpreter
from tracer.target.process.live import LiveProcess
from tracer.target.process.memory_copy import MemoryCopy
from tracer.target.process.pages import Pages
from tracer.target.process.source_files import origin_of
from tracer.target.pytorch.autograd import Autograd, Walked
from tracer.target.pytorch.census import Inventory, take_inventory
from tracer.target.pytorch.layout import StorageObject, TensorObject, wrapped_pointer
from tracer.target.pytorch.naming import read_names

NO_HOLDER = "[no holder found]"


class _Claims:
    """Gives each storage to the first path that reaches it."""

    def __init__(self, inventory: Inventory, memory: MemoryCopy, is_own: Callable[[Storage], bool]) -> None:
        self._is_own = is_own
        self._inventory = inventory
        self._read = memory.pages.process.read
        self._memory = memory
        self._claimed: set[tuple[int, int]] = set()
        self._tensors: set[int] = set()
        self._later: deque[tuple[TensorObject, Path]] = deque()
        self._graphs: deque[tuple[int, Path]] = deque()
        self.autograd = Autograd(memory, inventory)
        self.holders: dict[Path, Holder] = {}
        self.python_roots: list[tuple[int, Path]] = []

    def storage(self, found: StorageObject | None, path: Path, viewed_bytes: int | None = None) -> None:
        if found is None:
            return
        known = self._inventory.storage_of(found)
        storage = known or Storage(found.data, found.bytes, found.device, Provider.ALLOCATOR)
        if (storage.device, storage.address) not in self._claimed and self._is_own(storage):
            self._claimed.add((storage.device, storage.address))
            holder = self.holders.setdefault(path, Holder("", path.kind))
            holder.storages.append(storage)
            # A mapped checkpoint has many tensors, and the first to be reached is not what pins it.
            if storage.source is not Provider.ALLOCATOR and len(storage.tensors) > 1:
                viewed_bytes = None
            holder.viewed_bytes += min(storage.bytes, viewed_bytes or storage.bytes)

    def tensor(self, tensor: TensorObject | None, path: Path) -> None:
        if tensor and tensor.address not in self._tensors:
            self._tensors.add(tensor.address)
            self.storage(self._inventory.layout.read_storage(self._read, tensor.storage), path, tensor.bytes)
            if tensor.autograd:
                self._later.append((tensor, path))

    def wrapper(self, address: int, slot: int | None, form: Form, path: Path) -> None:
        """Follows a Python object with a C++ one inside. Its slot is read anew, as a loop may replace it every step."""
        layout = self._inventory.layout
        with survived("read a tensor's slot again", Unreadable):
            now = word(self._read, slot) & ~1 if slot and form is Form.TENSOR else address
            if word(self._read, now + 8) == self._memory.word(address + 8):
                address = now
        # The slot may have been in a list's storage that has been freed since. The object itself is then still good.
        with survived("read a tensor's wrapper", Unreadable):
            pointer = wrapped_pointer(self._read, address)
            if form is Form.TENSOR:
                self.tensor(self.autograd.tensor_at(pointer), path)
            else:
                self.storage(layout.read_storage(self._read, pointer), path)

    def context(self, address: int, size: int, path: Path) -> None:
        """Follows a grad_fn, or the `ctx` of a custom function, which has what save_for_backward saved."""
        words, saved = struct.unpack(f"{size // 8}Q", self._memory.read(address, size // 8 * 8)), Walked()
        self._graphs += [(each, path) for each in words if self.autograd.is_node(each)]
        self.autograd.saved_in(self.autograd.with_vectors(words), saved)
        self._claim_saved(saved, path.then(".saved_tensors"))

    def _claim_saved(self, saved: Walked, path: Path) -> None:
        for address in saved.tensors:
            if tensor := self.autograd.tensor_at(address):
                self.tensor(tensor, path)
                self.python_roots.append((tensor.python, path))
        self.python_roots += [(address, path) for address in saved.python]

    def follow_autograd(self) -> None:
        """Runs after everything that is held directly, so that a parameter is the model's and not the graph's."""
        while self._later or self._graphs:
            if self._later:
                tensor, path = self._later.popleft()
                meta = self.autograd.meta(tensor)
                for address, step in ((meta.gradient, ".grad"), (meta.base, "._base")):
                    if address:
                        self.tensor(self.autograd.tensor_at(address), path.then(step))
                if meta.function:
                    self._graphs.append((meta.function, path))
                continue
            node, path = self._graphs.popleft()
            if (walked := self.autograd.walk(node)).nodes:
                path = path if path.folded == " -> grad_fn" else path.then(" -> grad_fn")
                path.nodes += walked.nodes
                self._claim_saved(walked, path)

    def leftovers(self) -> None:
        """Returns only those that are still there, as a busy process has freed others since the census."""
        nobody, layout = Path(Hold.NONE, NO_HOLDER, NO_HOLDER), self._inventory.layout
        for found in self._inventory.objects.values():
            is_claimed = (found.device, found.data) in self._claimed
            if not is_claimed and layout.read_storage(self._read, found.address) == found:
                self.storage(found, nobody)


def _settle(search: Search, claims: _Claims) -> None:
    """Follows Python and C++ references in turn, until neither leads further."""
    graph = search.graph
    while len(reached := search.run()):
        wrappers = reached[np.isin(graph.forms[reached], (Form.TENSOR, Form.STORAGE, Form.NODE))]
        for number in wrappers.tolist():
            address, kind, path = int(graph.addresses[number]), graph.kind(number), search.path_to(number)
            if kind.form is Form.NODE:
                claims.context(address, kind.basic_size, path)
            else:
                claims.wrapper(address, search.slot_of(number), kind.form, path)
        claims.follow_autograd()
        roots, claims.python_roots = claims.python_roots, []
        search.add_roots([address for address, _ in roots], [path for _, path in roots])


def _search_python(types: Types, inventory: Inventory, claims: _Claims) -> tuple[int, list[str]]:
    frames = list(running_frames(types))
    slots = [(frame, frame.start + 8 * index, name) for frame in frames for index, name in enumerate(frame.names)]
    values = [types.memory.word(slot) & ~1 for _, slot, _ in slots]
    wrappers = (tensor.python for tensor in inventory.tensors.values())
    graph = Graph(types, [*values, *(frame.globals for frame in frames), *wrappers])
    inventory.apply(read_names(types, graph.addresses))
    search = Search(graph)
    scopes = search.module_scopes()
    # A path never passes through a module: each is a root of its own.
    search.reserve(list(scopes))

    def is_own(file: str) -> bool:
        return origin_of(file, None) in (Origin.USER, Origin.GENERATED)

    for own in (True, False):
        chosen = {scope: name for scope, (name, file) in scopes.items() if (name == "__main__" or is_own(file)) == own}
        ordered = sorted(chosen, key=lambda scope: chosen[scope] != "__main__")
        search.add_roots(ordered, [search.root(Hold.PATH, chosen[scope]) for scope in ordered], GLOBALS)
        _settle(search, claims)
        for (frame, slot, name), value in zip(slots, values, strict=True):
            if is_own(types.string(types.field(frame.code, "PyCodeObject.co_filename"), 1024) or "") == own:
                function = types.string(types.field(frame.code, "PyCodeObject.co_name"))
                module = f"{scopes[frame.globals][0]}." if frame.globals in scopes else ""
                search.add_roots([value], [search.root(Hold.PATH, f"{module}{function}().{name}")], slot=slot)
        _settle(search, claims)
    search.allow_keys()
    _settle(search, claims)
    search.add_outside_roots()
    _settle(search, claims)
    search.add_cycle_roots()
    _settle(search, claims)
    return len(graph.addresses), graph.warnings + search.warnings


def find_holders(process: LiveProcess, is_own: Callable[[Storage], bool] = lambda _: True) -> Holders:
    try:
        pages = Pages(process)
    except Unreadable:
        return Holders(process.pid, warnings=["the process exited before it was read"])
    with contextlib.closing(pages):
        inventory, memory = take_inventory(pages), MemoryCopy(pages)
        claims, objects, warnings = _Claims(inventory, memory, is_own), 0, inventory.census.warnings
        storages = inventory.census.storages
        if storages and not list(filter(is_own, storages)):
            # A forked worker that has only what it inherited is not worth the search.
            return Holders(process.pid, warnings=warnings)
        try:
            if python := find_interpreter(process, pages.mappings):
                objects, more = _search_python(Types(memory, python), inventory, claims)
                warnings += more
        except UnknownPython as error:
            warnings.append(f"{error}, so no holder can be named")
        claims.leftovers()
    if claims.autograd.is_cut_short:
        warnings.append("the autograd graphs are too large to follow to their ends")
    if not process.has_memory:
        warnings = ["the process exited while it was read"]
    for path, holder in claims.holders.items():
        holder.path = str(path)
    return Holders(process.pid, sorted(claims.holders.values(), key=lambda holder: -holder.bytes), objects, warnings)
