"""Each of the ordinary situations in cases/ gets its answer."""

import pytest
from gpus import ASYNC, EXPANDABLE, JOBS, MIB
from harness import marked_line

TRAINING, FRAGMENTED = JOBS / "cases/training.py", JOBS / "cases/fragmented.py"
LEAKED, COPIED = [n for n, line in enumerate(TRAINING.read_text().splitlines(), 1) if "# CULPRIT" in line]


def record(gpu, fault, *options, **settings):
    return gpu.record(gpu.start(TRAINING, 600, fault, **settings), "-d", 3, *options).finish()


@pytest.mark.parametrize("allocator", ["", ASYNC])
def test_a_leak_has_its_line_and_its_steps_begin_with_the_forward_pass(gpu, allocator):
    trace = record(gpu, "leak", allocator=allocator)
    report = trace.json("leaks")
    (site,) = report["sites"]
    assert (report["answer"], site["line"], site["device"], report["warnings"]) == ("leak", LEAKED, "cuda:0", [])
    assert f"training.py:{marked_line(TRAINING, 'out = model(')} in step" in trace.text("steps")


def test_a_full_queue_of_rounded_blocks_is_no_leak(gpu):
    report = record(gpu, "queue").json("leaks")
    assert (report["answer"], report["sites"], report["suspects"]) == ("no_leak", [], [])


def test_a_leak_of_pinned_memory_has_its_line_and_its_holder_and_counts_in_the_verdict(gpu):
    report = record(gpu, "pinned", "--holders").json("leaks")
    (site,) = report["sites"]
    assert (site["line"], site["domain"], site["device"]) == (COPIED, "pinned", "cpu")
    assert site["holders"][0]["path"] == "__main__.kept[*]"
    for growth in (report["growth"]["tensors"], report["growth"]["total"], report["growth_within"]["pinned_tensors"]):
        assert growth == pytest.approx(site["live_bytes"], rel=0.2)


def test_forked_workers_have_none_of_the_gpus_memory(gpu):
    trace = record(gpu, "workers")
    report = trace.json("stat")
    main, *workers = report["processes"]
    assert [each["role"] for each in workers] == ["worker"] * 2
    assert {row["pid"] for row in trace.events("allocation", "--device", "cuda")} == {main["pid"]}
    assert [each["pid"] for each in report["gpus"][0]["processes"]] == [main["pid"]]
    assert trace.json("peak")["bytes"] <= report["gpu_memory"][0]["peak_reserved_bytes"] - 200 * MIB


def test_fragmentation_is_named_with_the_line_that_pins_the_segments_and_the_advice_works(gpu):
    recording = gpu.run(FRAGMENTED)
    unit, trace = int(recording.out.until("UNIT")), recording.trace
    report = trace.json("leaks")
    ((refusal,), (death,)) = report["out_of_memory"], report["post_mortems"]
    assert (refusal["line"], refusal["survived"]) == (marked_line(FRAGMENTED, "# REFUSED"), False)
    assert (death["reason"], death["bytes"], death["largest_free_bytes"]) == ("fragmentation", 60 * unit, 28 * unit)
    (pinning,) = death["pinning_sites"]
    assert (pinning["line"], pinning["pinned_bytes"]) == (marked_line(FRAGMENTED), 30 * 28 * unit)
    assert {site["line"] for site in report["sites"]} <= {marked_line(FRAGMENTED)}
    for command in ("leaks", "peak", "stat"):
        lead = next(line for line in trace.text(command).splitlines()[1:] if line and not line.startswith("# gap"))
        assert "Out of memory on cuda:0: its cache is fragmented" in lead

    first = trace.json("explain")["findings"][0]
    assert (first["cause"], first["line"]) == ("fragmentation", marked_line(FRAGMENTED))
    assert "expandable_segments:True" in first["advice"]

    assert death["expandable_segments_would_help"]
    assert gpu.run(FRAGMENTED, allocator=EXPANDABLE).trace.json("stat")["out_of_memory"] == []
