"""The census, alone and at the start of a recording. The oracle is the process's own list of storages."""

import json
import mmap
import os
import time
from pathlib import Path

import numpy as np
import pytest
from building import tool
from harness import COMMAND, TARGETS, Started, assert_refused, marked_line, output_of, run


def census(pid):
    return json.loads(output_of("census", "-p", pid, "--json"))


def as_own_list(storages):
    return {str(each["address"]): [each["bytes"], sorted(each["tensors"], key=str)] for each in storages}


def own_list(target):
    return {address: [size, sorted(tensors, key=str)] for address, (size, tensors) in target.ask("own_list").items()}


@pytest.fixture
def target(live):
    return live.start("storages.py")


def test_an_idle_census_equals_the_processs_own_list_despite_decoys(target):
    expected, found = own_list(target), census(target.pid)
    assert as_own_list(found["storages"]) == expected
    assert not found["partial"]
    assert {each["source"] for each in found["storages"]} == {"allocator", "shared", "wrapped"}
    assert "float32[10], float32[10, 100], float32[100, 10]" in output_of("census", "-p", target.pid)


def test_a_storage_that_has_neither_a_tensor_nor_a_python_object_is_found(target):
    addresses = target.ask("orphan_storages")
    assert {each["address"] for each in census(target.pid)["storages"] if each["bytes"] == 4 * 4321} == set(addresses)


def test_a_busy_census_has_what_stays_and_nothing_impossible(target):
    expected = own_list(target)
    target.ask("churn")
    for _ in range(5):
        found = as_own_list(census(target.pid)["storages"])
        assert {address: found.pop(address) for address in expected} == expected
        assert {size for size, _ in found.values()} <= {555 * 4, 4, 8}
        assert len(found) <= 60


def mapped_pages(pid):
    """Returns the pages that are present or being moved. Pages of files may leave, as the kernel reclaims them."""
    pages = set()
    with open(f"/proc/{pid}/pagemap", "rb") as pagemap:
        for line in Path(f"/proc/{pid}/maps").read_text().splitlines():
            start, end = (int(address, 16) // mmap.PAGESIZE for address in line.split()[0].split("-"))
            entries = np.frombuffer(os.pread(pagemap.fileno(), 8 * (end - start), 8 * start), np.uint64)
            pages.update((start + np.flatnonzero(entries >> 62)).tolist())
    return pages


def private_memory(pid):
    (line,) = (each for each in Path(f"/proc/{pid}/smaps_rollup").read_text().splitlines() if "Private_Dirty:" in each)
    return line


def test_looking_raises_neither_rss_nor_a_forked_childs_private_memory(target):
    target.ask("reserve")
    pids = (target.pid, target.ask("fork_sleeper"))
    time.sleep(0.3)
    before = {pid: (mapped_pages(pid), private_memory(pid)) for pid in pids}
    for pid in pids:
        found = census(pid)
        assert found["storages"][0]["bytes"] == 1 << 30 > found["scanned_bytes"]
        assert "__main__.untouched" in output_of("why", "-p", pid)
    for pid, (pages, private) in before.items():
        assert pages
        assert mapped_pages(pid) - pages == set()
        assert private_memory(pid) == private


@pytest.mark.parametrize("command", ["census", "why"])
def test_a_target_that_exits_meanwhile_gives_a_partial_answer_or_one_message(live, c10_shim, command):
    for delay in (0.1, 0.2, 0.3, 0.45, 0.7):
        target = live.start("holding.py", c10_shim)
        target.ask("crowd 300000")
        reader = live.keep(Started([*COMMAND, command, "-p", target.pid, "--json"]))
        time.sleep(delay)
        target.kill()
        if reader.wait() == 0:
            answer = json.loads(reader.out.rest())
            # The 500 tensors of the target's largest container alone have more than this.
            assert answer["partial"] or answer["bytes"] > 50_000
        else:
            assert reader.err.rest().startswith("tensorsnoop: error: ")


def test_a_process_without_torch_gets_one_message(live):
    assert_refused(run("census", "-p", live.keep(Started(["sleep", "100"])).pid), "not loaded PyTorch")


def test_a_recording_starts_from_the_census_and_its_peak_is_absolute(live, target):
    expected = {int(address): size for address, (size, _) in own_list(target).items()}
    recording = live.record(target)
    recording.await_census()
    target.ask("replace_base")
    trace = recording.stop()
    older = [row for row in trace.events("allocation") if row["origin"] == "census"]
    assert {row["address"]: row["bytes"] for row in older} == expected
    assert [row["bytes"] for row in older if row["state"] == "freed"] == [4000]
    totals = trace.json("stat")
    assert (totals["allocated_bytes"], totals["older_frees"]) == (8_000_000, 1)
    assert totals["live_bytes"] == sum(expected.values()) + 8_000_000 - 4000
    assert trace.json("peak")["bytes"] == sum(expected.values()) + 8_000_000
    assert trace.json("leaks")["sites"] == []
    assert live.trace(target, "own_list", "--no-census")[0].json("peak")["bytes"] == 0


def test_no_block_is_counted_twice_in_a_busy_process_or_in_its_fork(live, target):
    expected = sum(size for size, _ in own_list(target).values())
    target.ask("fork_sleeper")
    target.ask("churn")
    trace = live.record(target, "-d", 1).finish()
    assert 0 < trace.json("stat")["live_bytes"] - expected < 54 * 555 * 4
    assert trace.json("stat")["unknown"] == 0


def test_wrapped_buffers_belong_to_the_wrapping_line_and_count_once(live, target, tmp_path, torch_folder):
    libraries = [f"-L{torch_folder}/lib", "-lc10", "-ltorch_cpu"]
    flags = ["-std=c++20", "-shared", "-fPIC", f"-I{torch_folder}/include", "-o", tmp_path / "blobs.so"]
    tool("g++", *flags, TARGETS / "blobs.cpp", *libraries)
    recording = live.record(target)
    recording.await_census()
    checkpoint_bytes = target.ask("wrap")
    target.ask(f"from_blob {tmp_path}/blobs.so")
    trace = recording.stop()
    wrapped = [(row["bytes"], row["state"]) for row in trace.allocations() if row["source"] == "wrapped"]
    assert wrapped == [(4000, "live"), (1000, "live"), (6000, "freed"), (8001, "live"), (8002, "unknown")]
    live_by_line = {row["line"]: row["live_bytes"] for row in trace.json("report")["rows"]}
    assert live_by_line[marked_line(TARGETS / "storages.py", "# WRAPS")] == 5000
    assert live_by_line[marked_line(TARGETS / "storages.py", "# MAPS")] == checkpoint_bytes
    assert [len(each["tensors"]) for each in census(target.pid)["storages"] if each["bytes"] == checkpoint_bytes] == [2]


def test_the_verdict_sets_allocated_beside_reserved_and_the_drivers_total(live, bare, tmp_path):
    tool("gcc", "-shared", "-fPIC", TARGETS / "nvml.c", "-o", tmp_path / "libnvidia-ml.so.1")
    target = bare()
    recording = live.record(target, env=os.environ | {"LD_LIBRARY_PATH": str(tmp_path), "GPU_PID": str(target.pid)})
    target.ask(f"report 4096 {1 << 30} 1 0")
    trace = recording.stop()
    report = trace.json("leaks")
    assert [(each["allocated_bytes"], each["reserved_bytes"]) for each in report["devices"]] == [(1 << 30, 3 << 30)]
    assert report["driver_bytes"] == 5 << 30
    assert "3.0 GiB reserved, 2.0 GiB outside PyTorch" in trace.text("leaks")
