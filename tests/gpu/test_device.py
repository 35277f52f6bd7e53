"""The basics, on the device that scripts/gpu-check names. Those that only read memory need no BPF."""

import json
from pathlib import Path

import pytest
from conftest import need_gpu
from gpus import DEVICE, PYTHON
from harness import Started, marked_line, output_of

JOB = Path(__file__).with_name("job.py")


@pytest.fixture(scope="module")
def job():
    need_gpu()
    started = Started([PYTHON, JOB, DEVICE])
    try:
        started.out.until("READY")
    except AssertionError:
        pytest.fail(started.err.rest())
    yield started
    started.kill()


def test_census_lists_the_parameters_and_a_buffer(job):
    storages = json.loads(output_of("census", "-p", job.pid, "--json"))["storages"]
    own = [each for each in storages if each["device"] == DEVICE]
    assert sorted(each["bytes"] for each in own if each["category"] == "parameter") == [512, 512, 65536, 65536]
    assert next(each["bytes"] for each in own if each["tensors"]) == 3 << 20


def test_why_names_the_holder(job):
    holders = json.loads(output_of("why", "-p", job.pid, "--json"))["holders"]
    holder = next(each for each in holders if each["kind"] == "path")
    assert (holder["path"], holder["bytes"], holder["devices"]) == ("__main__.table", 3 << 20, [DEVICE])


def test_blocks_equal_the_profilers(live, job):
    trace, sizes = live.trace(job, "profile 2")
    assert sizes
    assert sorted(row["bytes"] for row in trace.allocations("--device", DEVICE)) == sizes


def test_backward_has_the_users_line(live, job):
    rows = live.trace(job, "train 2")[0].allocations("--device", DEVICE)
    lines = [{frame["line"] for frame in row["stack"] if frame["file"] == str(JOB)} for row in rows if row["node"]]
    assert lines
    assert all(marked_line(JOB, "# BACKWARD") in each for each in lines)


def test_leaks_finds_the_line(live, job):
    (site,) = live.trace(job, "leak 100")[0].json("leaks")["sites"]
    assert (site["line"], site["device"]) == (marked_line(JOB, "# LEAK"), DEVICE)


def test_a_refused_allocation_has_its_line(live, job):
    (refusal,) = live.trace(job, "overflow")[0].events("out_of_memory")
    assert (refusal["bytes"], refusal["device"]) == (1 << 46, DEVICE)
    assert marked_line(JOB, "# OVERFLOW") in [frame["line"] for frame in refusal["stack"]]
