"""`census`, `why` and `record` on a launcher whose children are forked and spawned, with ASLR off."""

import json
from types import SimpleNamespace

import pytest
from conftest import TARGET_PYTHON
from harness import TARGETS, Started, assert_refused, children_of, output_of, run

MIB = 1 << 20


@pytest.fixture(scope="module")
def job(module_live):
    """The spawned child looks like a fork of its parent: it has weights of the same size at the same address."""
    command = ["setarch", "-R", "sh", "-c", '"$@"; exit', "-", TARGET_PYTHON, TARGETS / "family.py", 40, "shared"]
    launcher = module_live.ready(module_live.keep(Started(command)))
    spawned, forked = launcher.ask("spawn 40"), launcher.ask("fork 3")
    (main,) = children_of(launcher.pid)
    sizes = {main: 41 * MIB, spawned: 40 * MIB, forked: 3 * MIB}
    return SimpleNamespace(launcher=launcher, main=main, spawned=spawned, forked=forked, sizes=sizes)


@pytest.mark.parametrize("command", ["census", "why"])
def test_children_are_covered_and_each_storage_counts_once(job, command):
    found = json.loads(output_of(command, "-p", job.launcher.pid, "--json"))
    assert {each["pid"]: each["bytes"] for each in found["processes"]} == job.sizes
    assert (found["pid"], found["bytes"], found["partial"]) == (job.launcher.pid, 84 * MIB, False)


def test_why_says_in_which_process_each_holder_is(job):
    text = output_of("why", "-p", job.launcher.pid)
    assert f"# process {job.launcher.pid} and its children: 84.0 MiB in 4 storages" in text
    assert f"process {job.forked}: __main__.batch: 3.0 MiB" in text
    assert f"process {job.spawned}: __main__.weights: 40.0 MiB" in text


def test_no_follow_reads_one_process(job):
    assert json.loads(output_of("census", "-p", job.main, "--no-follow", "--json"))["bytes"] == 41 * MIB
    assert_refused(run("census", "-p", job.launcher.pid, "--no-follow"), "has not loaded PyTorch")


def test_record_takes_no_spawned_child_for_a_fork(job, module_live):
    trace = module_live.record(job.launcher).stop()
    found = dict.fromkeys(job.sizes, 0)
    for row in trace.events("allocation"):
        found[row["pid"]] += row["bytes"] if row["source"] != "shared" else 0
    assert found == job.sizes | {job.main: 40 * MIB}
