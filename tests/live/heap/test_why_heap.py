"""`why --heap` and the scans of pymalloc's pools only read, so the targets here have no probes."""

import contextlib
import json
import shutil

import pytest
from conftest import other_python
from harness import AS_NOBODY, COMMAND, TARGETS, Started, eventually, output_of, run

from tracer.target.heap.containers import grown, largest
from tracer.target.heap.growth import Growth
from tracer.target.heap.snapshot import Snapshot, snapshot_of
from tracer.target.objects.pools import PoolScanner, find_arena_table
from tracer.target.objects.types import Types
from tracer.target.process.interpreter import find_interpreter
from tracer.target.process.live import LiveProcess
from tracer.target.process.memory_copy import MemoryCopy
from tracer.target.process.pages import Pages
from tracer.target.pytorch.census import Inventory

VERSIONS = ["3.10", "3.11", "3.12", "3.13", "3.14"]
ITEM_BYTES = 1100  # What growing.py adds to its memo for each word, to within a twentieth in every version.


def containers(pid, *options):
    return json.loads(output_of("why", "--heap", "-p", pid, "--json", *options))["holders"]


@pytest.mark.parametrize("version", VERSIONS)
def test_the_largest_holders_have_the_sizes_that_python_gives(live, c10_shim, version):
    target = live.start("growing.py", c10_shim, python=other_python(version))
    first, second, *_ = containers(target.pid)
    assert {each["path"]: each["bytes"] for each in (first, second)} == pytest.approx(target.ask("sizes"), rel=0.1)
    assert (first["type"], first["items"], second["type"], second["items"]) == ("list", 30_000, "dict", 20_000)


def test_only_what_grew_is_listed_with_its_rates(live, c10_shim):
    target = live.start("growing.py", c10_shim)
    target.ask("grow")
    (memo,) = containers(target.pid, "-d", 3)
    assert memo["path"] == "__main__.tokenizer.memo"
    assert memo["items_per_second"] == pytest.approx(2000, rel=0.15)
    assert memo["bytes_per_second"] / memo["items_per_second"] == pytest.approx(ITEM_BYTES, rel=0.15)


def grown_by(target, request):
    with contextlib.closing(LiveProcess(target.pid)) as process:
        with snapshot_of(process) as snapshot:
            before = snapshot.tree
        target.ask(request)
        with snapshot_of(process) as snapshot:
            return [each.container for each in grown(before, snapshot)]


def test_containers_with_one_path_are_summed(live, c10_shim):
    target = live.start("growing.py", c10_shim)
    (lists,) = grown_by(target, "spread")
    assert (lists.path, lists.type, lists.count, lists.grown_items) == ("__main__.by_user[*]", "list", 7, 21_000)
    assert lists.grown_bytes == pytest.approx(21_000 * 1050, rel=0.05)
    assert "__main__.by_user[*]: 7 list objects, 21,000 items" in output_of("why", "--heap", "-p", target.pid)


def test_what_passes_from_a_variable_to_an_object_that_had_it_all_along_is_no_growth(live, c10_shim):
    target = live.start("growing.py", c10_shim)
    target.ask("enter")
    (history,) = grown_by(target, "leave")
    assert history.path == "__main__.train().model['history']"
    assert history.grown_bytes == pytest.approx(500 * 1050, rel=0.05)


def test_objects_that_native_code_holds_are_summed_by_type(live, c10_shim):
    (rows,) = grown_by(live.start("growing.py", c10_shim), "branch")
    assert (rows.path, rows.count) == ("<xml.etree.ElementTree.Element held by native code>", 50_000)


@pytest.mark.parametrize("version", ["3.11", "3.14"])
def test_words_that_look_like_a_large_object_count_for_nothing(live, c10_shim, version):
    target = live.start("growing.py", c10_shim, python=other_python(version))
    before = sum(each["bytes"] for each in containers(target.pid))
    target.ask("mimic")
    assert sum(each["bytes"] for each in containers(target.pid)) == pytest.approx(before, rel=0.01)


def test_a_list_that_moves_to_a_new_mapping_during_a_reading_keeps_its_items(live, c10_shim):
    target = live.start("growing.py", c10_shim)
    with contextlib.closing(LiveProcess(target.pid)) as process, contextlib.closing(Pages(process)) as pages:
        python, inventory = find_interpreter(process, pages.mappings), Inventory(pages)
        target.ask("enlarge 1000000")
        corpus = largest(Snapshot(Types(MemoryCopy(pages), python), inventory))[0]
    assert (corpus.path, corpus.items) == ("__main__.corpus", 1_030_000)
    assert corpus.bytes == pytest.approx(30_000 * 1050 + 8 * 1_030_000, rel=0.1)


def test_why_heap_needs_no_root(live, c10_shim, open_folder):
    command = [*AS_NOBODY, other_python("3.12"), TARGETS / "growing.py", shutil.copy(c10_shim, open_folder)]
    target = live.ready(live.keep(Started(command)))
    result = run("why", "--heap", "-p", target.pid, command=[*AS_NOBODY, *COMMAND])
    assert "__main__.corpus: list, 30,000 items" in result.stdout, result.stderr


@pytest.mark.parametrize("version", VERSIONS)
def test_scans_of_the_pools_measure_what_a_container_gains(live, c10_shim, version):
    target = live.start("growing.py", c10_shim, python=other_python(version))
    target.ask("grow")
    with contextlib.closing(LiveProcess(target.pid)) as process:
        python, rounds = find_interpreter(process, process.mappings()), []
        with contextlib.closing(Pages(process)) as pages:
            growth = Growth(find_arena_table(Types(MemoryCopy(pages), python)))

        def has_scanned_enough():
            with contextlib.closing(Pages(process)) as pages:
                rounds.append(growth.next_round(Types(MemoryCopy(pages), python)))
            return sum(bool(each.gains) for each in rounds) >= 8

        eventually(has_scanned_enough)
    memo = max(rounds[-1].gains, key=lambda address: rounds[-1].gains[address].bytes_by_type.total())
    first, *later = (each for each in rounds if memo in each.gains)
    size = sum(each.gains[memo].bytes_by_type.total() for each in later)
    assert size / (later[-1].lengths[memo] - first.lengths[memo]) == pytest.approx(ITEM_BYTES, rel=0.15)


class Interrupted(Pages):
    """Calls a function once, just after the next read that covers a given address."""

    _action = None

    def after_reading(self, address, action):
        self._address, self._action = address, action

    def read(self, address, size):
        data = super().read(address, size)
        if self._action and address <= self._address < address + size:
            action, self._action = self._action, None
            action()
        return data


@pytest.mark.parametrize("is_known", [False, True])
def test_the_table_of_arenas_may_move_while_it_is_sought_or_read(live, c10_shim, is_known):
    target = live.start("growing.py", c10_shim)
    target.ask("multiply")  # A small table would stay as it was, in malloc's cache.
    with contextlib.closing(LiveProcess(target.pid)) as process, contextlib.closing(Interrupted(process)) as pages:
        types = Types(MemoryCopy(pages), find_interpreter(process, pages.mappings))
        variable = find_arena_table(types)
        table = process.read(variable, 8)
        pages.after_reading(variable, lambda: target.ask("multiply"))
        if not is_known:
            assert find_arena_table(types) == variable
        scan = PoolScanner(variable).scan(types)
        assert process.read(variable, 8) != table
    assert scan.bytes_by_type["bytes"] >= 2 * 300_000 * 450
