"""The target's own CPU clock is the oracle for samples."""

import pytest
from building import build_plugin
from conftest import other_python
from harness import assert_in_order, assert_refused, code_of, names, python_frames, run

HERTZ = 500


def test_samples_follow_cpu_time_through_new_threads_and_the_vdso(live, bare, tmp_path):
    target, plugin = bare(), build_plugin(tmp_path / "libplugin.so")
    pristine = {name: code_of(target.pid, name) for name in ("libc10.so", "ld-linux")}
    recording = live.record(target, "--cpu", "-F", HERTZ)
    clock_seconds = target.ask(f"busy {plugin}")
    assert {name: code_of(target.pid, name) for name in pristine} == pristine
    trace = recording.stop()

    samples = trace.events("sample", "--native")
    spinning = [row for row in samples if "spin" in names(row)]
    assert sum(row["tid"] == row["pid"] for row in spinning) == pytest.approx(0.6 * HERTZ, rel=0.25)
    assert sum(row["tid"] != row["pid"] for row in spinning) == pytest.approx(0.3 * HERTZ, rel=0.25)
    in_vdso = [row for row in samples if row["stack"][0].get("library") == "[vdso]" and "spin" not in names(row)]
    assert len(in_vdso) > 0.5 * clock_seconds * HERTZ
    assert sum("read_clock" in names(row) and not row["stack_cut"] for row in in_vdso) >= len(in_vdso) - 2

    profile = trace.json("report")["cpu"]
    assert profile["samples"] == len(samples)
    (spin,) = [row for row in profile["functions"] if row["name"] == "spin"]
    assert spin["total_ns"] == len(spinning) * 10**9 // HERTZ
    assert_refused(run("leaks", "-i", trace.path), "samples only", "--memory")


@pytest.mark.parametrize("version", ["3.10", "3.11", "3.14"])
def test_samples_name_code_that_reuses_an_address(live, bare, version):
    trace, _ = live.trace(bare(python=other_python(version)), "busy_in_new_code", "--cpu", "-F", HERTZ)
    made = [[frame for frame in python_frames(row) if "<made" in (frame[0] or "")] for row in trace.events("sample")]
    seen = [frames for frames in made if len(frames) == 2]
    numbers = [int(frames[0][0][6:-1]) for frames in seen]
    assert numbers == sorted(numbers)
    assert len(set(numbers)) > 50
    for number, frames in zip(numbers, seen, strict=True):
        assert frames == [(f"<made {number}>", 1, f"inner{number}"), (f"<made {number}>", 2, f"outer{number}")]


def test_time_by_op_agrees_with_the_probes_even_in_generated_kernels(live):
    trace, _ = live.trace(live.start("steps.py", "convnet"), "run 30", "--cpu", "-F", HERTZ, "--ops")
    report = trace.json("report")
    probed = {row["name"]: row["self_ns"] for row in report["ops"]}
    sampled = {row["name"]: row["self_ns"] for row in report["cpu"]["ops"] if (row["name"] or "").startswith("aten")}
    for name in ("aten::convolution_backward", "aten::mkldnn_convolution", "aten::max_pool2d_with_indices"):
        assert sampled[name] / sum(sampled.values()) == pytest.approx(probed[name] / sum(probed.values()), abs=0.07)
    assert report["rows"]
    in_generated_code = [row for row in trace.events("sample") if row["stack_scanned"] and row["ops"]]
    assert in_generated_code
    for row in in_generated_code:
        assert_in_order(names(row), "step", "<module>")
