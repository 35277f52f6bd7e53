"""`record --wall` on real PyTorch. The oracle is the program's own clock."""

import json
import os
from pathlib import Path

import pytest
from conftest import unavailable
from harness import CASES, TARGETS, marked_line

TIMED = TARGETS / "timed.py"
CAUSES = {
    "slow_storage": ("data_wait", "mostly blocked"),
    "straggler": ("straggler", "rank 1 holds up rank 0"),
    "compile_counter_recompiles": ("compile", "self.calls == "),
    "gc_pauses": ("gc", "gc.freeze()"),
    "openmp_oversubscribed": ("threads", "it may use 1"),
}


@pytest.fixture(scope="module")
def target(module_live):
    return module_live.start("timed.py")


@pytest.fixture(scope="module")
def trained(module_live, target):
    return module_live.trace(target, "train 40", "--wall")


def wall_by_line(report):
    return {each["line"]: each["wall_ns"] for each in report["wall"]["lines"] if each["file"] == str(TIMED)}


def test_injected_delays_are_measured_and_a_thread_that_stays_blocked_is_there(trained, target):
    trace, truth = trained
    report = trace.json("report")
    threads, length = {each["tid"]: each for each in report["wall"]["threads"]}, report["end_ns"] - report["start_ns"]
    assert threads[truth["blocked"]]["waits_ns"] == {"lock": length}
    assert sum(threads[target.pid][f"{state}_ns"] for state in ("running", "runnable", "blocked")) == length
    lines = wall_by_line(report)
    assert lines[marked_line(TIMED, "# READS")] == pytest.approx(truth["data"], rel=0.1)
    assert lines[marked_line(TIMED, "# PAUSES")] == pytest.approx(truth["pause"], rel=0.1)
    assert (report["findings"][0]["cause"], report["findings"][0]["line"]) == (
        "data_wait",
        marked_line(TIMED, "# READS"),
    )


def test_steps_are_split_and_the_slow_one_is_explained(trained):
    trace, truth = trained
    (loop,) = trace.json("steps")["wall"]
    assert len(loop["steps"]) == 40
    assert all(sum(each["split"].values()) == each["end_ns"] - each["start_ns"] for each in loop["steps"])
    # A wait for a core is a part of its own, and samples decide how much of the running time was the loader's.
    asleep, data_wait = truth["asleep_in_steps"], sum(each["split"]["data_wait_ns"] for each in loop["steps"])
    assert 0.95 * asleep <= data_wait <= 1.05 * asleep + truth["running"]
    slowest = loop["slow_steps"][0]
    assert (slowest["step"], slowest["part"], slowest["line"]) == (20, "other", marked_line(TIMED, "# PAUSES"))
    assert "step 20 took" in trace.text("steps")


def test_the_exports_have_all_of_the_time(trained):
    trace, _ = trained
    total = sum(each["wall_ns"] for each in trace.json("report")["wall"]["threads"])
    assert sum(int(line.split()[-1]) for line in trace.text("export", "-f", "folded", "-o", "-").splitlines()) == total
    events = json.loads(trace.text("export", "-f", "chrome", "-o", "-"))["traceEvents"]
    spans = [each for each in events if each.get("cat") == "wall"]
    assert 1000 * sum(each["dur"] for each in spans) == pytest.approx(total)
    assert {"wait: sleep", "wait: lock"} <= {each["name"] for each in spans}
    assert sum(each.get("name", "").startswith("ProfilerStep#") for each in events) == 40


def test_a_thread_that_comes_and_goes_has_its_life_and_its_processor_time(live, target):
    trace, lives = live.trace(target, "short_threads", "--wall")
    threads = {str(each["tid"]): each for each in trace.json("report")["wall"]["threads"]}
    for tid, (cpu_ns, life_ns) in lives.items():
        assert threads[tid]["running_ns"] == pytest.approx(cpu_ns, rel=0.1)
        assert threads[tid]["wall_ns"] == pytest.approx(life_ns, rel=0.1)


def test_a_recording_with_no_activity_says_so(live, target):
    for options in (["--wall"], []):
        words = live.record(target, "-d", 0.3, *options).finish().text("report")
        assert "no activity" in words and f"tensorsnoop stacks -p {target.pid}" in words


@pytest.mark.parametrize("name", CAUSES)
def test_a_reported_slowness_has_its_cause_and_its_line(live, name):
    (cause, words), path = CAUSES[name], CASES / f"{name}.py"
    trace = live.record(live.start(path, 600), "--wall", "-d", 3).finish()
    report = trace.json("report")
    finding = report["findings"][0]
    assert finding["cause"] == cause
    assert (finding["file"], finding["line"]) == ((None, None) if cause == "gc" else (str(path), marked_line(path)))
    assert words in " ".join(trace.text("report").split())
    if cause == "gc":
        assert report["cpu"]["lines"][0]["name"] == "[Python's cyclic collector]"
    if cause == "straggler":
        assert finding["rank"] == 1
        assert finding["share"] * report["wall"]["processes"][1]["mean_step_ns"] == pytest.approx(1e8, rel=0.1)


@pytest.fixture
def cgroup_with_quota():
    """Gives a cgroup with 0.3 cores. List it before `live`, so that its processes have ended when it is removed."""
    if Path("/sys/fs/cgroup/cpu").exists():
        root, quota = "/sys/fs/cgroup/cpu", "cpu.cfs_quota_us"
    else:
        root, quota = "/sys/fs/cgroup", "cpu.max"
    folder = Path(root, f"tensorsnoop-test-{os.getpid()}")
    try:
        folder.mkdir()
        (folder / quota).write_text("30000")
    except OSError as error:
        if folder.exists():
            folder.rmdir()
        unavailable(f"no cgroup with a quota can be made: {error}")
    yield folder
    folder.rmdir()


def test_a_quota_that_runs_out_is_named(cgroup_with_quota, live):
    target = live.start("timed.py")
    target.ask(f"join_cgroup {cgroup_with_quota / 'cgroup.procs'}")
    trace, _ = live.trace(target, "burn 2000", "--wall")
    finding = trace.json("report")["findings"][0]
    assert finding["cause"] == "throttled" and "0.3 cores" in finding["evidence"][0]
