"""Finds which tensors a process's modules and optimizers hold now, under the names that PyTorch gives them."""

import contextlib
import itertools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field

import numpy as np

from symbolizer.memory import Read, Unreadable
from tracer.failures import survived
from tracer.model.codes import Category
from tracer.model.names import UNNAMED_PARAMETER
from tracer.model.tables import Integers
from tracer.target.objects.attributes import attributes_of, by_name, items_of
from tracer.target.objects.graph import tracked_objects
from tracer.target.objects.pools import PoolScanner, find_arena_table
from tracer.target.objects.types import Form, Types
from tracer.target.process.interpreter import UnknownPython, find_interpreter
from tracer.target.process.memory_copy import MemoryCopy
from tracer.target.process.pages import Pages
from tracer.target.process.residency import PageMap
from tracer.target.pytorch.layout import data_of, gradient_of, wrapped_pointer

_MAX_MODULES = 200_000
_MAX_COUNTED = 10 * _MAX_MODULES
_MAX_NAME = 400
_MAX_GRADIENTS = 200_000
_CLASSES = ("Module", "Optimizer")  # The instances of these, and of their subclasses, give tensors names.

Sighting = tuple[int, int]  # The addresses of a TensorImpl, and of the data that it viewed.
Gradients = dict[Sighting, Sighting]  # By their parameters.


@dataclass
class Names:
    tensors: dict[int, tuple[str, Category]] = field(default_factory=dict)  # By the address of the TensorImpl.
    modules: dict[int, str] = field(default_factory=dict)  # By the address of the Python object.

    def sightings(self, read: Read, gradients: Gradients) -> Iterator[tuple[Sighting, str, Category]]:
        """Yields each tensor as it is now, with the gradient that it had when `gradients` were read.

        A training job replaces its gradients in less time than it takes to read the names.
        """
        for address, (name, category) in self.tensors.items():
            if category is not Category.GRADIENT:
                yield (seen := (address, data_of(read, address))), name, category
                if category is Category.PARAMETER and seen in gradients:
                    yield gradients[seen], f"{name}.grad", Category.GRADIENT


def gradients_of(read: Read, tensors: Iterable[int]) -> Gradients:
    found = ((tensor, gradient_of(read, tensor)) for tensor in itertools.islice(tensors, _MAX_GRADIENTS))
    return {(tensor, data_of(read, tensor)): (grad, data_of(read, grad)) for tensor, grad in found if grad}


def _instances(types: Types, objects: Integers) -> dict[str, list[int]]:
    kinds = types.memory.words(objects + types.layout["PyObject.ob_type"])
    lineages = {
        address: {base.name for base in map(types.at, kind.bases) if base}
        for address in np.unique(kinds).tolist()
        if (kind := types.at(address))
    }
    chosen = {name: [kind for kind, names in lineages.items() if name in names] for name in _CLASSES}
    return {name: objects[np.isin(kinds, own)][:_MAX_MODULES].tolist() for name, own in chosen.items()}


def _walk(children: dict[int, dict[str, int]], root: int, seen: set[int]) -> Iterator[tuple[int, str]]:
    """Goes depth first, so that a tied weight has the name that named_parameters() gives it."""
    work = [(root, "")]
    while work:
        module, path = work.pop()
        if module in children and module not in seen:
            seen.add(module)
            yield module, path
            work += [(child, f"{path[-_MAX_NAME:]}{name}.") for name, child in reversed(children[module].items())]


class _Reader:
    def __init__(self, types: Types) -> None:
        self._types = types
        self.names = Names()

    def _tensor(self, address: int) -> int:
        kind = self._types.of(address)
        return wrapped_pointer(self._types.memory.read, address) if kind and kind.form is Form.TENSOR else 0

    def _name(self, tensor: int, name: str, category: Category) -> None:
        if tensor:
            self.names.tensors.setdefault(tensor, (name[-_MAX_NAME:], category))

    def _paths(self, children: dict[int, dict[str, int]]) -> Iterator[tuple[int, str]]:
        """Yields each module with its path, in the order of named_modules(). The largest model names what is shared."""
        roots = children.keys() - {child for own in children.values() for child in own.values()}
        # Many roots may share one large model, so the counting is bounded.
        most = _MAX_COUNTED // max(1, len(roots))
        sizes = {root: sum(1 for _ in itertools.islice(_walk(children, root, set()), most)) for root in roots}
        seen: set[int] = set()
        for root in sorted(sizes, key=lambda module: -sizes[module]):
            yield from _walk(children, root, seen)

    def read_modules(self, modules: list[int]) -> None:
        types = self._types
        attributes = {module: own for module in modules if "_modules" in (own := attributes_of(types, module))}

        def dicts(name: str) -> dict[int, dict[str, int]]:
            found = items_of(types, [own.get(name, 0) for own in attributes.values()])
            return {module: by_name(types, items) for module, items in zip(attributes, found, strict=True)}

        children, parameters, buffers = dicts("_modules"), dicts("_parameters"), dicts("_buffers")
        for module, path in self._paths(children):
            kind = types.of(module)
            self.names.modules[module] = path[:-1] or f"[{kind.name if kind else 'Module'}]"
            for name, value in (parameters[module] | buffers[module]).items():
                self._name(tensor := self._tensor(value), path + name, Category.PARAMETER)
                gradient = gradient_of(types.memory.pages.process.read, tensor) if tensor else 0
                self._name(gradient, f"{path}{name}.grad", Category.GRADIENT)

    def read_optimizer(self, optimizer: int) -> None:
        types = self._types
        (states,) = items_of(types, [attributes_of(types, optimizer).get("state", 0)])
        for (parameter, _), items in zip(states, items_of(types, [state for _, state in states]), strict=True):
            owner, _ = self.names.tensors.get(self._tensor(parameter), (UNNAMED_PARAMETER, None))
            for name, value in by_name(types, items).items():
                self._name(self._tensor(value), f"{owner}:{name}", Category.OPTIMIZER_STATE)


def read_names(types: Types, objects: Integers) -> Names:
    reader, instances = _Reader(types), _instances(types, objects)
    reader.read_modules(instances["Module"])
    for optimizer in instances["Optimizer"]:
        reader.read_optimizer(optimizer)
    return reader.names


def find_names(pages: Pages, stop: Callable[[], bool] = lambda: False) -> Names:
    """Finds no names in a process that has no Python that we know."""
    memory = MemoryCopy(pages)
    with survived("read the names of tensors", UnknownPython, Unreadable), contextlib.closing(memory):
        if python := find_interpreter(pages.process, pages.mappings):
            types = Types(memory, python)
            # The collector's lists need a copy of the whole heap. A scan of the pools does not, but it tries words that
            # only look like pointers, which without a page map would make the memory there resident.
            if isinstance(pages.residency, PageMap) and (table := find_arena_table(types)):
                return read_names(types, PoolScanner(table).instances(types, _CLASSES, stop))
            return read_names(types, np.sort(tracked_objects(types)[0]))
    return Names()
