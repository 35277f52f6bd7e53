"""Tensor IDs against a model of the tensors themselves, with few addresses and with lost events."""

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from tracer.analysis.attribution.labels import TensorIds
from tracer.capture.sources.tensors.block_index import BlockIndex
from tracer.capture.sources.tensors.events import TensorEvent
from tracer.capture.sources.tensors.views import VIEW, ViewTracker
from tracer.model.schema import ALLOCATION, LINK, OPEN, TENSOR_DEVICE
from tracer.model.tables import join, last_of_each


class Model:
    """Blocks are freed with their last tensor, and the lowest free address is always used next."""

    def __init__(self):
        self.tensors, self.blocks, self.family, self.events = {}, [], {}, []
        self.time = 0

    def tick(self):
        self.time += 1
        return self.time

    def new_block(self):
        used = {address for address, _, end in self.blocks if end == OPEN}
        self.blocks.append([min(set(range(64, 64 * 64, 64)) - used), self.tick(), OPEN])
        self.family[len(self.blocks)] = {len(self.blocks)}
        return len(self.blocks)

    def release(self, block):
        if block not in self.tensors.values():
            self.blocks[block - 1][2] = self.tick()

    def note(self, kind, tensor):
        self.events.append((self.tick(), kind, tensor, self.blocks[self.tensors[tensor] - 1][0]))

    def act(self, action, tensor, other):
        shared = self.tensors.get(other)
        if tensor not in self.tensors:
            self.tensors[tensor] = shared if action == "share" and shared else self.new_block()
            self.note(TensorEvent.CREATE, tensor)
        elif action == "destroy":
            self.note(TensorEvent.DESTROY, tensor)
            self.release(self.tensors.pop(tensor))
        elif action == "use":
            self.note(TensorEvent.SEEN, tensor)
        else:
            old = self.tensors[tensor]
            new = self.tensors[tensor] = shared if action == "share" and shared else self.new_block()
            joined = self.family[old] | self.family[new]
            self.family.update(dict.fromkeys(joined, joined))
            self.release(old)
            self.note(TensorEvent.SEEN, tensor)


def assigned_ids(model, lost, batch):
    blocks = np.zeros(len(model.blocks), ALLOCATION)
    blocks["id"], blocks["bytes"] = np.arange(1, len(blocks) + 1), 64
    blocks["address"], blocks["alloc_ns"], blocks["end_ns"] = zip(*model.blocks, strict=True)
    times, kinds, tensors, data = np.array(model.events).T
    is_lost = np.isin(np.arange(len(times)), list(lost))
    views = np.zeros(len(times), VIEW)
    views["address"], views["kind"], views["generation"] = tensors, kinds, np.cumsum(is_lost)
    views["block"] = BlockIndex(blocks).ids(data.astype(np.uint64), times)
    views, tracker = views[~is_lost], ViewTracker()
    links = join([tracker.follow(views[at : at + batch]).links for at in range(0, len(views), batch)], LINK)
    return dict(zip(blocks["id"].tolist(), TensorIds(links).of(blocks["id"]).tolist(), strict=True))


ACTIONS = st.lists(
    st.tuples(st.sampled_from(["destroy", "destroy", "use", "replace", "share"]), st.integers(1, 3), st.integers(1, 3)),
    min_size=1,
    max_size=60,
)


def played(actions):
    model = Model()
    for action in actions:
        model.act(*action)
    return model


@settings(max_examples=200)
@given(ACTIONS, st.integers(1, 30))
def test_ids_are_the_models_families(actions, batch):
    model = played(actions)
    assert assigned_ids(model, (), batch) == {block: min(family) for block, family in model.family.items()}


@settings(max_examples=200)
@given(ACTIONS, st.sets(st.integers(0, 60), max_size=25), st.integers(1, 30))
def test_lost_events_may_split_a_family_and_never_join_two(actions, lost, batch):
    model = played(actions)
    assert all(first in model.family[block] for block, first in assigned_ids(model, lost, batch).items())


@settings(max_examples=200)
@given(ACTIONS, st.integers(1, 30))
def test_a_tensor_has_the_device_of_the_last_block_that_it_was_seen_on(actions, batch):
    model = played(actions)
    _, kinds, tensors, data = np.array(model.events).T
    views, objects, expected = np.zeros(len(kinds), VIEW), {}, {}
    views["address"], views["kind"], views["device"] = tensors, kinds, data // 64 % 3
    is_new = kinds == TensorEvent.CREATE
    views["object"] = np.where(is_new, np.cumsum(is_new), 0)
    # Some tensors are made with no storage, as `detach` makes them.
    views["block"] = np.where(is_new & (tensors == 1), 0, data)
    for view in views:
        objects[view["address"]] = view["object"] or objects[view["address"]]
        if view["block"]:
            expected[objects[view["address"]]] = view["device"]
    tracker = ViewTracker()
    rows = join([tracker.follow(views[at : at + batch]).devices for at in range(0, len(views), batch)], TENSOR_DEVICE)
    assert dict(last_of_each(rows, "id").tolist()) == expected
