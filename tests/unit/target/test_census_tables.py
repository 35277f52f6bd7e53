"""The census's work on whole tables, against the same done for one object at a time."""

import math
import types
from collections import Counter

import numpy as np
import pytest

from tracer.model.storages import STORAGE, Storages, have_equals
from tracer.model.tables import project
from tracer.target.pytorch.blocks import merged, places_of
from tracer.target.pytorch.layout import STORAGE_OBJECT, STORAGE_WORDS, TENSOR_WORDS, StorageObject, TensorLayout

VTABLE, FIRST, SIZES = 0x7F0000001000, 2, 8
seeds = pytest.mark.parametrize("seed", range(10))


def crowded_blocks(chance, count):
    rows = np.zeros(count, STORAGE)
    rows["device"] = chance.choice([0, 1, 12], count)
    rows["address"] = chance.integers(1, 400, count) * 8
    # Intel's GPUs have addresses with the top bit set.
    rows["address"][rows["device"] == 12] += np.uint64(255 << 56)
    rows["bytes"], rows["source"] = 8 * chance.integers(1, 9, count), chance.integers(3, size=count)
    rows["is_own"] = chance.random(count) < 0.8
    return rows


@seeds
def test_blocks_that_overlap_become_one_and_each_storage_is_found_in_it(seed):
    rows, expected = crowded_blocks(np.random.default_rng(seed), seed * 40), []
    for device, address, size, source in sorted(rows[["device", "address", "bytes", "source"]].tolist()):
        if expected and (last := expected[-1])[0] == device and address < last[1] + last[2]:
            last[2] = max(last[2], address + size - last[1])
            last[3] = min(last[3], source) if address == last[1] else last[3]
        else:
            expected.append([device, address, size, source])
    blocks = merged(rows)
    assert blocks[["device", "address", "bytes", "source"]].tolist() == list(map(tuple, expected))
    storages, places = Storages(blocks), places_of(project(rows, STORAGE_OBJECT, data=rows["address"]), blocks)
    for at, (device, address, size) in zip(places.tolist(), rows[["device", "address", "bytes"]].tolist(), strict=True):
        block = storages.around(device, address, size)
        assert block is storages[at]
        assert block.address <= address < address + size <= block.address + block.bytes
        assert storages.around(device, address, block.bytes + 1) is None


@seeds
def test_grouping_the_own_storages_keeps_their_counts_sizes_and_names(seed):
    storages = Storages(merged(crowded_blocks(np.random.default_rng(seed), seed * 20)))
    for at in range(0, len(storages), 7):
        storages[at].name = f"weight{at}"
    found = Counter()
    for each, count in storages.own_kinds():
        found[each.bytes, each.device, each.source, each.name] += count
    assert found == Counter((each.bytes, each.device, each.source, each.name) for each in storages.own())


@seeds
def test_an_inherited_block_has_its_parents_address_and_size(seed):
    chance = np.random.default_rng(seed)
    rows, others = crowded_blocks(chance, 300), crowded_blocks(chance, seed * 50)
    others = others[np.unique(others["address"], return_index=True)[1]]
    known = set(others[["address", "bytes"]].tolist())
    assert have_equals(rows, others).tolist() == [each in known for each in rows[["address", "bytes"]].tolist()]


def headers(chance, count, width):
    words = chance.choice(np.array([0, 1, 2, 3, 14, 1 << 40, (1 << 64) - 1], np.uint64), (count, width))
    words[:, 0] = chance.choice([VTABLE, VTABLE, VTABLE, VTABLE + 8], count)
    return np.arange(count, dtype=np.uint64) * 256, words


@seeds
def test_storages_are_decoded_together_as_they_are_alone(seed):
    layout, (addresses, words) = TensorLayout({VTABLE}, set()), headers(np.random.default_rng(seed), 500, STORAGE_WORDS)
    alone = list(filter(None, map(layout.storage, addresses.tolist(), words.tolist())))
    assert 0 < len(alone) < 500
    assert [StorageObject(*row) for row in layout.storages(addresses, words).tolist()] == alone


@seeds
def test_tensors_are_decoded_together_as_they_are_alone(seed):
    def read(address, size):
        return np.full(size // 8, address % 2 + 1, np.uint64).tobytes()

    chance, layout = np.random.default_rng(seed), TensorLayout(set(), {VTABLE}, FIRST, SIZES)
    addresses, words = headers(chance, 500, TENSOR_WORDS)
    for row in words[::2]:
        shape = chance.integers(1, 4, chance.integers(6)).tolist()
        row[SIZES : SIZES + 1 + len(shape)], row[SIZES + 12] = [len(shape), *shape], math.prod(shape)
    pairs = zip(addresses.tolist(), words.tolist(), strict=True)
    alone = list(filter(None, (layout.tensor(*each, read) for each in pairs)))
    assert len({each.shape for each in alone}) > 10
    assert [layout.tensor_of_row(*row) for row in layout.tensors(addresses, words, read).tolist()] == alone


@pytest.mark.parametrize(("references", "is_known"), [(0, True), (1, False)])
def test_only_live_storages_can_show_that_a_layout_is_unknown(references, is_known):
    no_code = types.SimpleNamespace(is_code=lambda words: np.zeros(len(words), bool))
    storage = [VTABLE, references, 0x5000, *[0] * (STORAGE_WORDS - 3)]
    assert TensorLayout({VTABLE}, set()).discover(no_code, [storage], []) == is_known
