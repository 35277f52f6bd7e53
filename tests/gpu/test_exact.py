"""Every block and segment is what PyTorch's own snapshot says."""

import pytest
from consumers import memory_viz
from gpus import EXPANDABLE, JOBS, exported_snapshot, layout
from harness import marked_line

JOB = JOBS / "allocator_job.py"


@pytest.fixture(scope="module", params=["", EXPANDABLE], ids=["default", "expandable"])
def job(module_gpu, request):
    started = module_gpu.start(JOB, allocator=request.param)
    started.ask("vary 90")
    # A MemPool cannot have expandable segments.
    if not request.param:
        started.ask("use_a_private_pool")
    yield started
    started.kill()


def assert_equals(trace, oracle):
    assert layout(exported_snapshot(trace)["segments"]) == layout(oracle["segments"])
    report = trace.json("stat", "--device", "cuda")
    assert (report["live_bytes"], report["unknown"], report["warnings"]) == (oracle["allocated"], 0, [])
    (account,) = report["gpu_memory"]
    assert (account["allocated_bytes"], account["reserved_bytes"]) == (oracle["allocated"], oracle["reserved"])
    return report


def test_a_late_attach_finds_every_block_and_segment(module_gpu, job):
    assert_equals(*module_gpu.trace(job, "oracle"))


def test_blocks_segments_and_peaks_are_exact_after_steps(module_gpu, job):
    recording = module_gpu.record(job)
    for request in ("reset_peaks", "train 3", "vary 300"):
        job.ask(request)
    trace, oracle = recording.stop(), job.ask("oracle")
    report = assert_equals(trace, oracle)
    assert trace.json("peak", "--device", "cuda")["bytes"] == oracle["peak_allocated"]
    assert report["gpu_memory"][0]["peak_reserved_bytes"] == oracle["peak_reserved"]
    (call,) = report["cache_calls"]
    assert (call["call"], call["count"], call["line"]) == ("empty_cache", 300 // 20, marked_line(JOB, "# EMPTY"))


def test_a_job_that_never_pauses_is_exact_too(module_gpu, job):
    job.ask("churn 1")
    recording = module_gpu.record(job)
    recording.await_census()
    job.ask("churn 0")
    assert_equals(recording.stop(), job.ask("oracle"))


def test_the_snapshots_history_leads_from_the_old_segments_to_the_new(module_gpu, job):
    def granules(segments):
        return {at for each in segments for at in range(each["address"], each["address"] + each["total_size"], 2 << 20)}

    mapped = granules(job.ask("oracle")["segments"])
    trace, _ = module_gpu.trace(job, "vary 100")
    snapshot = exported_snapshot(trace)
    assert f"segments: {len(job.ask('oracle')['segments'])}\n" in memory_viz().segsum(snapshot)
    changes = [each for each in snapshot["device_traces"][0] if each["action"].startswith("segment")]
    assert changes
    for each in changes:
        own = granules([{"address": each["addr"], "total_size": each["size"]}])
        if each["action"] in ("segment_alloc", "segment_map"):
            assert own.isdisjoint(mapped)
            mapped |= own
        else:
            assert own <= mapped
            mapped -= own
    assert mapped == granules(job.ask("oracle")["segments"])


def test_the_state_at_an_out_of_memory_error_is_exact(module_gpu, job):
    """This test ends the module's job, so it must come last."""
    retries = job.ask("oracle")["retries"]
    recording = module_gpu.record(job)
    recording.await_census()
    oracle = job.ask("fill_and_die")
    trace = recording.finish()
    assert layout(exported_snapshot(trace)["segments"]) == layout(oracle["segments"])
    report = trace.json("leaks")
    (death,) = report["post_mortems"]
    assert (death["cause"], death["reason"]) == ("out_of_memory", "live_tensors")
    assert (death["bytes"], death["reserved_bytes"]) == (oracle["allocated"], oracle["reserved"])
    assert death["sites"][0]["line"] == marked_line(JOB, "# FILL")
    common = [each for each in oracle["segments"] if each["segment_pool_id"] == [0, 0]]
    free = [block["size"] for each in common for block in each["blocks"] if block["state"] == "inactive"]
    assert death["largest_free_bytes"] == max(free)
    (call,) = report["cache_calls"]
    assert (call["call"], call["count"], call["line"]) == (
        "retry",
        oracle["retries"] - retries,
        death["sites"][0]["line"],
    )
