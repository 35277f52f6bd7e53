"""Finds the tensor ID, category, name and module of each block, from what was seen of it."""

import functools

import numpy as np

from tracer.analysis.attribution.sites import Phase, Sites
from tracer.model.codes import Category, Evidence, Provider, State
from tracer.model.definitions import Definitions
from tracer.model.schema import LINK, MARK
from tracer.model.tables import Integers, Table, join, where
from tracer.store.reader import Trace


class TensorIds:
    """A tensor's ID is that of the first block that it, or any tensor that shared a block with it, viewed."""

    def __init__(self, links: Table) -> None:
        first: dict[int, int] = {}

        def root(block: int) -> int:
            while first.setdefault(block, block) != block:
                first[block] = first[first[block]]
                block = first[block]
            return block

        for block, successor in links.tolist():
            earlier, later = sorted((root(block), root(successor)))
            first[later] = earlier
        blocks = sorted(first)
        self._blocks = np.array(blocks, np.int64)
        self._firsts = np.array([root(block) for block in blocks], np.int64)

    def of(self, blocks: Integers) -> Integers:
        if not len(self._blocks):
            return blocks
        at = np.minimum(np.searchsorted(self._blocks, blocks), len(self._blocks) - 1)
        return np.where(self._blocks[at] == blocks, self._firsts[at], blocks)


_ROLES = Evidence.PARAMETER | Evidence.GRADIENT | Evidence.OPTIMIZER_STATE


class _Lookup:
    """Holds a number for each of some IDs, and 0 for any other. `merge` makes one of several."""

    def __init__(self, ids: Integers, values: Integers, merge: np.ufunc) -> None:
        order = np.argsort(ids, kind="stable")
        starts = np.flatnonzero(np.diff(ids[order], prepend=-1))
        self._ids = np.concatenate(([0], ids[order][starts]))
        self._values = np.concatenate((np.zeros(1, values.dtype), merge.reduceat(values[order], starts)))

    def __getitem__(self, ids: Integers) -> Integers:
        at = np.minimum(np.searchsorted(self._ids, ids), len(self._ids) - 1)
        return np.where(self._ids[at] == ids, self._values[at], 0).astype(np.int64)


class Labels:
    """Each method takes allocation rows. Without `record --tensors`, all is unknown, which is 0."""

    def __init__(self, trace: Trace, sites: Sites) -> None:
        self._definitions: Definitions = trace.definitions
        self._sites = sites
        ids, evidence, special, links = [np.zeros(0, np.int64)], [np.zeros(0, np.uint8)], [], []
        # What is learned of a block at any time holds for all of its life.
        if trace.definitions.recording.tensors:
            for chunk in trace.chunks(0, frozenset({"marks", "links"})):
                marks = chunk["marks"]
                ids.append(marks["id"].copy())
                evidence.append(marks["evidence"].copy())
                special.append(where(marks, marks["evidence"] & _ROLES != 0))
                links.append(chunk["links"])
        self._evidence = _Lookup(np.concatenate(ids), np.concatenate(evidence), np.bitwise_or)
        self._ids, roles = TensorIds(join(links, LINK)), join(special, MARK)
        tensors = self._ids.of(roles["id"])
        self._roles = _Lookup(tensors, roles["evidence"] & _ROLES, np.bitwise_or)
        self._names = _Lookup(tensors, roles["name"], np.maximum)
        self._owners = _Lookup(tensors, self._ids.of(roles["owner"]), np.maximum)
        self._texts = list(self._definitions.names)
        self._numbers = {text: number for number, text in reversed(list(enumerate(self._texts)))}

    def text(self, number: int) -> str | None:
        """Returns the text of a number that `names` or `modules` gave."""
        return self._texts[number]

    def _number(self, text: str | None) -> int:
        if text not in self._numbers:
            self._numbers[text] = len(self._texts)
            self._texts.append(text)
        return self._numbers[text]

    @functools.cached_property
    def _module_of_stack(self) -> Integers:
        return np.array([stack.module for stack in self._definitions.stacks], np.int64)

    def tensor_ids(self, rows: Table) -> Integers:
        """The ID is 0 for a library's scratch space: a block that came and went with no tensor on it."""
        if not self._definitions.recording.tensors:
            return np.zeros(len(rows), np.int64)
        scratch = (self._evidence[rows["id"]] & Evidence.VIEWED == 0) & (rows["state"] == State.FREED)
        return np.where(scratch & (rows["source"] == Provider.ALLOCATOR), 0, self._ids.of(rows["id"]))

    def categories(self, rows: Table) -> Integers:
        """Returns values of Category."""
        if not self._definitions.recording.tensors:
            return np.zeros(len(rows), np.int64)
        seen = self._evidence[rows["id"]] | self._roles[self._ids.of(rows["id"])]
        phases, in_module = self._sites.phases[rows["stack"]], self._module_of_stack[rows["stack"]] != 0
        is_temporary = seen & Evidence.TEMPORARY != 0
        before_backward = ~is_temporary & (phases != Phase.BACKWARD) & (phases != Phase.OPTIMIZER)
        rules = {
            Category.UNKNOWN: self.tensor_ids(rows) == 0,
            Category.PARAMETER: seen & Evidence.PARAMETER != 0,
            Category.GRADIENT: seen & Evidence.GRADIENT != 0,
            Category.OPTIMIZER_STATE: (seen & Evidence.OPTIMIZER_STATE != 0) | (phases == Phase.OPTIMIZER_SETUP),
            Category.TEMPORARY: is_temporary & (seen & Evidence.TAKEN != 0),
            Category.AUTOGRAD_DETAIL: ~is_temporary & (phases == Phase.BACKWARD),
            Category.ACTIVATION: before_backward & (in_module | (seen & Evidence.DERIVED != 0)),
            Category.INPUT: before_backward & ((seen & Evidence.CONSUMED != 0) | (phases == Phase.DATA)),
        }
        return np.select(list(rules.values()), list(rules), Category.UNKNOWN)

    def names(self, rows: Table) -> Integers:
        """`fc.weight` for a parameter, `fc.weight.grad` for its gradient and `fc.weight:exp_avg` for its state."""
        tensors = self._ids.of(rows["id"])
        names, owners = self._names[tensors], self._names[self._owners[tensors]]
        for owner in np.unique(owners[(names == 0) & (owners != 0)]).tolist():
            names[(names == 0) & (owners == owner)] = self._number(f"{self._texts[owner]}.grad")
        return names

    def modules(self, rows: Table) -> Integers:
        """Returns the module that a named block belongs to; for any other, the one that was being called."""
        names = self.names(rows)
        numbers, places = np.unique(np.where(names, -names, self._module_of_stack[rows["stack"]]), return_inverse=True)
        texts = [
            self._texts[number] if number >= 0 else _module_of(self._texts[-number]) for number in numbers.tolist()
        ]
        return np.array([self._number(text) for text in texts], np.int64)[places]


def _module_of(name: str | None) -> str | None:
    return (name or "").partition(":")[0].removesuffix(".grad").rpartition(".")[0] or "[root]"
