"""Refusals, libraries, other processes, pinned memory and backward, on one job that survives them all."""

import json
import struct

import pytest
from gpus import JOBS, MIB, STANDIN
from harness import marked_line, output_of, python_frames

JOB = JOBS / "allocator_job.py"


@pytest.fixture(scope="module")
def module_job(module_gpu):
    return module_gpu.start(JOB)


@pytest.fixture
def job(module_job):
    yield module_job
    module_job.ask("release")
    module_job.ask("limit 100")


def record(gpu, job, *requests, options=()):
    recording = gpu.record(job, *options)
    recording.await_census()
    for request in requests:
        job.ask(request)
    return recording.stop()


def diagnosis(trace):
    report = trace.json("leaks")
    (refusal,) = report["out_of_memory"]
    assert (refusal["line"], refusal["survived"], report["post_mortems"]) == (marked_line(JOB, "# REFUSED"), True, [])
    assert refusal["diagnosis"]["expandable_segments_would_help"] is False
    assert "expandable_segments" not in trace.text("leaks")
    return refusal["diagnosis"]


def test_a_refusal_that_is_caught_is_listed_and_is_no_death(module_gpu, job):
    trace = record(module_gpu, job, "be_refused 200", "train 30")
    assert diagnosis(trace)["reason"] == "too_large"
    assert "caught the error and went on" in trace.text("stat")
    assert "out_of_memory" not in [each["cause"] for each in trace.json("explain")["findings"]]


def test_a_librarys_memory_is_named_as_the_cause(module_gpu, job):
    size = job.ask("free_share 60")
    found = diagnosis(trace := record(module_gpu, job, f"take_from_the_driver {size}", "be_refused 50"))
    assert trace.json("explain")["findings"][0]["line"] == marked_line(JOB, "# DRIVER")
    (library,) = found["libraries"]
    assert (found["reason"], library["bytes"]) == ("outside_pytorch", size)
    assert (library["library"][:6], library["site"]["line"]) == ("libffi", marked_line(JOB, "# DRIVER"))


def test_another_process_is_named_as_the_cause(module_gpu, job):
    other = module_gpu.start(JOB)
    other.ask("hold 60")
    reserved = other.ask("oracle")["reserved"]
    trace = record(module_gpu, job, "be_refused 50")
    other.kill()
    found = diagnosis(trace)
    assert found["reason"] == "another_process"
    (finding,) = trace.json("explain")["findings"]
    assert (finding["cause"], finding["line"]) == ("out_of_memory", None) and "nvidia-smi" in finding["advice"]
    assert reserved < found["other_processes_bytes"] == trace.json("stat")["gpu_memory"][0]["other_processes_bytes"]


def test_what_a_private_pool_keeps_is_no_fragmentation(module_gpu, job):
    assert diagnosis(record(module_gpu, job, "free_in_a_private_pool 60", "be_refused 50"))["reason"] == "private_pools"


def test_the_processs_own_limit_is_named_as_the_cause(module_gpu, job):
    assert diagnosis(record(module_gpu, job, "limit 30", "be_refused 40"))["reason"] == "limit"


def test_a_library_that_keeps_taking_memory_is_a_leak_and_the_timeline_shows_it(module_gpu, job, tmp_path):
    trace = record(module_gpu, job, "leak_in_a_library 100")
    report = trace.json("leaks")
    assert (report["answer"], report["sites"]) == ("leak", [])
    assert "outside PyTorch's allocator" in report["evidence"]
    (account,) = report["gpu_memory"]
    assert account["outside_bytes"] > account["libraries"][0]["bytes"] == 200 * MIB
    finding = trace.json("explain")["findings"][0]
    assert (finding["cause"], finding["line"]) == ("leak", account["libraries"][0]["site"]["line"])
    assert finding["evidence"][0].startswith("200.0 MiB was taken from the driver by")

    trace.text("export", "-f", "chrome", "-o", tmp_path / "trace.json")
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    last = {each["name"]: each["args"]["bytes"] for each in events if each["ph"] == "C"}
    shown = [last[f"{name} on cuda:0"] for name in ("live", "reserved", "outside PyTorch")]
    assert shown == [account[f"{name}_bytes"] for name in ("allocated", "reserved", "outside")]


def test_pinned_blocks_have_their_true_sizes_and_lifetimes_also_from_before_the_attach(module_gpu, job):
    job.ask("pin 3000")
    storages = json.loads(output_of("census", "-p", job.pid, "--json"))["storages"]
    assert [each["bytes"] for each in storages if each["domain"] == "pinned"] == [4096]
    for options in ([], ["--sample-bytes", "4k"]):
        rows = record(module_gpu, job, "pin 300000", "release", "pin 3000", options=options).events("allocation")
        pinned = [row for row in rows if row["domain"] == "pinned" and row["state"] == "freed"]
        assert [(row["origin"], row["bytes"]) for row in pinned] == [("census", 4096), ("traced", 1 << 19)]
        assert python_frames(pinned[1])[0][1] == marked_line(JOB, "# PIN")


@pytest.mark.parametrize("is_reentrant", [0, 1])
@pytest.mark.parametrize("options", [[], ["--no-native"]])
def test_python_that_runs_in_backward_has_the_users_backward_line_too(module_gpu, job, is_reentrant, options):
    trace = record(module_gpu, job, f"train_with_python_in_backward {is_reentrant}", options=options)
    rows = [row for row in trace.allocations("--device", "cuda") if row["tid"] != job.pid]
    own = [[each for each in python_frames(row) if each[0] == str(JOB)] for row in rows]
    lines = [[line for _, line, name in frames if name != "<module>"] for frames in own]
    hook, recomputed, backward = (marked_line(JOB, f"# {mark}") for mark in ("HOOK", "RECOMPUTED", "BACKWARD"))
    assert {tuple(each) for each in lines} == {(backward,), (hook, backward), (recomputed, backward)}


@pytest.mark.skipif(not STANDIN, reason="only the stand-in counts NVML's clients")
def test_nvml_is_shut_down_after_each_reading(module_gpu, job):
    def clients_and_starts():
        return struct.unpack_from("ii", module_gpu.ledger.read_bytes())

    clients, starts = clients_and_starts()
    record(module_gpu, job, "leak 50")
    assert clients_and_starts()[0] == clients
    assert clients_and_starts()[1] >= starts + 2
