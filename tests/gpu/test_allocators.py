"""Other allocators, other builds, and jobs on several GPUs."""

import json
import re
import subprocess

import pytest
from building import tool
from gpus import ASYNC, JOBS, PYTHON
from harness import marked_line, output_of

JOB = JOBS / "allocator_job.py"


def test_cuda_malloc_async_is_exact_after_a_late_attach_and_its_refusals_have_their_line(gpu):
    job = gpu.start(JOB, allocator=ASYNC)
    job.ask("vary 50")
    recording = gpu.record(job)
    recording.await_census()
    for request in ("reset_peaks", "vary 100", "be_refused 200"):
        job.ask(request)
    trace, oracle = recording.stop(), job.ask("oracle")
    report = trace.json("stat", "--device", "cuda")
    assert (report["live_bytes"], report["devices"][0]["peak_bytes"]) == (oracle["allocated"], oracle["peak_allocated"])
    (refusal,) = report["out_of_memory"]
    assert (refusal["line"], refusal["diagnosis"]["reason"]) == (marked_line(JOB, "# REFUSED"), "too_large")


PLUGGED_IN = """
#include <dlfcn.h>
#include <stddef.h>
static int (*driver(const char *name))() { return dlsym(dlopen("libcuda.so.1", RTLD_LAZY), name); }
void *take(size_t size) { void *address = 0; return driver("cuMemAlloc_v2")(&address, size), address; }
void give(void *address) { driver("cuMemFree_v2")(address); }
"""


def start_plugged_in(gpu):
    library = gpu.live.folder / "libplugged.so"
    tool("gcc", "-w", "-shared", "-fPIC", "-xc", "-", "-o", library, input=PLUGGED_IN)
    plug = f"m.change_current_allocator(m.CUDAPluggableAllocator({str(library)!r}, 'take', 'give'))"
    code = f"import runpy, torch; m = torch.cuda.memory; {plug}; torch.cuda.synchronize(); runpy.run_path({str(JOB)!r})"
    return gpu.start_code(code)


@pytest.mark.parametrize("kind", ["plugged in", "NO_CUDA_MEMORY_CACHING"])
def test_an_allocator_that_cannot_be_seen_gives_a_warning_and_no_all_clear(gpu, kind):
    job = start_plugged_in(gpu) if kind == "plugged in" else gpu.start(JOB, PYTORCH_NO_CUDA_MEMORY_CACHING="1")
    report = gpu.trace(job, "train 200")[0].json("leaks")
    assert report["answer"] == "undecided"
    assert kind in report["evidence"]
    assert any(kind in each for each in report["warnings"])


def test_an_allocator_that_has_been_destroyed_at_exit_is_not_taken_for_another(gpu):
    """Exit handlers run in reverse order, so these print DESTROYED and pause after PyTorch's destructors have run."""
    code = """import ctypes
libc = ctypes.CDLL(None)
libc.strdup.restype = ctypes.c_void_p
libc["__cxa_atexit"](libc.pause, None, None)
libc["__cxa_atexit"](libc.system, ctypes.c_void_p(libc.strdup(b"echo DESTROYED")), None)
import torch
torch.empty(1, device="cuda"), print("READY", flush=True), input()"""
    recording = gpu.record(job := gpu.start_code(code))
    recording.await_census()
    job.tell()
    job.out.until("DESTROYED")
    report = recording.stop().json("stat")
    assert (report["warnings"], report["gpu_memory"][0]["peak_reserved_bytes"]) == ([], 2 << 20)


@pytest.fixture
def stripped(tmp_path):
    """Gives the settings under which a job loads a stripped copy of libc10_cuda in place of its own."""
    script = "import importlib.util as u; print(u.find_spec('torch').submodule_search_locations[0])"
    folder = subprocess.check_output([PYTHON, "-c", script], text=True).strip()
    tool("strip", f"{folder}/lib/libc10_cuda.so", "-o", tmp_path / "libc10_cuda.so")
    needed = subprocess.check_output(["ldd", f"{folder}/lib/libc10_cuda.so"], text=True)
    folders = dict.fromkeys(re.findall(r"=> (/\S+)/lib(?:c10|cu)", needed))
    return {"LD_PRELOAD": str(tmp_path / "libc10_cuda.so"), "LD_LIBRARY_PATH": ":".join(folders)}


def test_a_stripped_build_loses_its_segments_with_a_message_and_keeps_its_blocks(gpu, stripped):
    job = gpu.start(JOB, **stripped)
    job.ask("vary 50")
    trace, _ = gpu.trace(job, "leak 100")
    oracle, report = job.ask("oracle"), trace.json("leaks")
    (warning,) = report["warnings"]
    assert "segments" in warning
    assert "stripped" in warning
    assert [site["line"] for site in report["sites"]] == [marked_line(JOB, "# LEAK")]
    assert trace.json("stat", "--device", "cuda")["live_bytes"] == oracle["allocated"]
    (account,) = report["gpu_memory"]
    assert (account["reserved_bytes"], account["peak_reserved_bytes"]) == (oracle["reserved"], None)

    unseen = gpu.trace(gpu.start(JOB, allocator=ASYNC, **stripped), "train 200")[0].json("leaks")
    assert (unseen["answer"], "cudaMallocAsync" in unseen["evidence"]) == ("undecided", True)


def need_two_gpus(gpu):
    code = "import torch; print(torch.cuda.device_count())"
    if int(subprocess.check_output([PYTHON, "-c", code], env=gpu.environment)) < 2:
        pytest.skip("there is only one GPU")


def test_ranks_that_each_have_a_cuda_0_are_on_two_gpus_and_their_leak_is_listed_once(gpu):
    need_two_gpus(gpu)
    visible = gpu.environment.get("CUDA_VISIBLE_DEVICES", "0,1").split(",")
    ranks = [gpu.start(JOB, CUDA_VISIBLE_DEVICES=visible[rank], RANK=str(rank)) for rank in range(2)]
    recordings = [gpu.record(each) for each in ranks]
    for rank in ranks:
        rank.tell("leak 100")
    for rank in ranks:
        rank.answer()
    inputs = [word for each in recordings for word in ("-i", each.stop().path)]
    report, leaks = (json.loads(output_of(command, "--json", *inputs)) for command in ("stat", "leaks"))
    live = {each["device"]: each["live_bytes"] for each in report["devices"]}
    assert [live["cuda:0"], live["cuda:1"]] == [each.ask("oracle")["allocated"] for each in ranks]
    identities = [{"uuid": each["uuid"], "bytes": each["bytes"]} for each in report["gpus"]]
    assert identities == [each.ask("gpus")[0] for each in ranks]
    assert [site["devices"] for site in leaks["sites"]] == [["cuda:0", "cuda:1"]]
    assert f"cuda:1 is what process {ranks[1].pid} calls cuda:0" in output_of("peak", *inputs)


def test_a_census_of_a_launcher_tells_its_ranks_gpus_apart(gpu):
    need_two_gpus(gpu)
    code = f"""import os, subprocess, sys
for visible in os.environ.get("CUDA_VISIBLE_DEVICES", "0,1").split(",")[:2]:
    subprocess.Popen([sys.executable, {str(JOB)!r}], env=os.environ | {{"CUDA_VISIBLE_DEVICES": visible}})
os.wait()"""
    launcher = gpu.start_code(code)
    allocated = gpu.live.ready(launcher).ask("oracle")["allocated"]
    devices = json.loads(output_of("census", "-p", launcher.pid, "--json"))["devices"]
    assert (devices["cuda:0"], devices["cuda:1"]) == (allocated, allocated)
