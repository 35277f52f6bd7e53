"""`record --device` records one kind of device exactly, and says that it left out the others."""

from gpus import JOBS, exported_snapshot, layout
from harness import code_of, marked_line

JOB = JOBS / "allocator_job.py"


def changed_bytes(before, after):
    return sum(one != other for one, other in zip(before, after, strict=True))


def test_a_gpu_alone_is_exact_has_fewer_probes_and_gives_no_verdict_on_the_host(gpu):
    job = gpu.start(JOB)
    job.ask("vary 30")
    job.ask("use_the_host")
    code, recording = code_of(job.pid, "libc10.so"), gpu.record(job)
    with_all = code_of(job.pid, "libc10.so")
    recording.stop()
    recording = gpu.record(job, "--device", "cuda")
    assert 0 < changed_bytes(code, code_of(job.pid, "libc10.so")) < changed_bytes(code, with_all)
    recording.await_census()
    job.ask("use_the_host")
    job.ask("leak 60")
    trace, oracle = recording.stop(), job.ask("oracle")
    assert {row["device"] for row in trace.events("allocation")} == {"cuda:0"}
    assert layout(exported_snapshot(trace)["segments"]) == layout(oracle["segments"])
    report = trace.json("leaks")
    assert (report["sites"][0]["line"], report["growth"]) == (marked_line(JOB, "# LEAK"), None)
    assert report["warnings"] == ["only the memory of cuda was recorded (--device)"]


def test_the_cpu_alone_has_pinned_and_shared_memory_and_does_not_clear_the_gpu(gpu):
    job = gpu.start(JOB)
    recording = gpu.record(job, "--device", "cpu")
    recording.await_census()
    job.ask("use_the_host")
    job.ask("leak 60")
    trace = recording.stop()
    assert {row["device"] for row in trace.events("allocation")} == {"cpu"}
    assert [row["bytes"] for row in trace.allocations() if not row["free_ns"]] == [4444, 5555, 8192]
    report = trace.json("leaks")
    assert (report["sites"], report["gpu_memory"]) == ([], [])
    assert report["evidence"].endswith("(only cpu was recorded)")
