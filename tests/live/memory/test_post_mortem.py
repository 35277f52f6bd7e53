import os
import signal
from pathlib import Path

import pytest
from harness import TARGETS, marked_line

LINE = marked_line(TARGETS / "bare.py", "# FILL")


def test_a_killed_target_leaves_a_trace_that_leads_with_the_culprit(live, bare):
    target = bare()
    recording = live.record(target)
    target.ask("hold 3 1000")
    target.ask("fill_memory 20")
    os.kill(target.pid, signal.SIGKILL)
    trace = recording.finish()
    (death,) = trace.json("stat")["post_mortems"]
    assert (death["cause"], death["status"], death["estimate"]) == ("signal", 9, False)
    assert (death["sites"][0]["line"], [site["bytes"] for site in death["sites"]]) == (LINE, [20 << 20, 3000])
    for command in ("leaks", "peak", "report", "stat"):
        _, ending, culprit, *_ = trace.text(command).splitlines()
        assert "was killed by SIGKILL, with 20.0 MiB live" in ending
        assert f"bare.py:{LINE} in fill_memory" in culprit


def test_a_refusal_gives_what_was_live_on_that_device_at_that_moment(live, bare):
    target = bare()
    recording = live.record(target)
    for request in ("hold 1 500", "report 4096 2048 1 0", f"report_failure {1 << 30} 1 0", "report 4096 -2048 1 0"):
        target.ask(request)
    report = recording.stop().json("leaks")
    (refusal,) = report["out_of_memory"]
    assert (refusal["diagnosis"]["bytes"], refusal["diagnosis"]["sites"][0]["device"]) == (2048, "cuda:0")
    assert (refusal["survived"], report["post_mortems"]) == (True, [])


def test_rocms_two_names_are_one_device(live, bare):
    target = bare()
    recording = live.record(target)
    # The third number is c10's device type: 6 is HIP, and 1 is CUDA.
    for request in ("report 4096 2048 6 1", "report 8192 512 1 1", "report 4096 -2048 1 1"):
        target.ask(request)
    assert [(each["device"], each["live_bytes"]) for each in recording.stop().json("stat")["devices"]] == [
        ("cuda:1", 512)
    ]


@pytest.fixture
def small_cgroup():
    """Gives a cgroup with 150 MiB of memory, below this process's own, under cgroup v1 or v2."""
    own = dict(line.split(":", 2)[1:] for line in Path("/proc/self/cgroup").read_text().splitlines())
    if "memory" in own:
        place, limit = f"memory{own['memory']}", "memory.limit_in_bytes"
    else:
        place, limit = own[""][1:], "memory.max"
    folder = Path("/sys/fs/cgroup", place, f"tensorsnoop-test-{os.getpid()}")
    try:
        folder.mkdir()
        (folder / limit).write_text(str(150 << 20))
    except OSError as error:
        if folder.exists():
            folder.rmdir()
        # This skips even in CI, since a host need not delegate its memory controller.
        pytest.skip(f"this machine allows no memory cgroup: {error}")
    yield folder
    folder.rmdir()


@pytest.mark.parametrize("options", [[], ["--budget", "5%", "--sample-bytes", "512k"]])
def test_the_oom_killer_is_named_with_the_line_that_filled_the_cgroup(small_cgroup, live, bare, options):
    target = bare()
    (small_cgroup / "cgroup.procs").write_text(str(target.pid))
    recording = live.record(target, *options)
    target.tell("fill_memory 2000")
    trace = recording.finish()
    (death,) = trace.json("leaks")["post_mortems"]
    assert (death["cause"], death["sites"][0]["line"], death["estimate"]) == ("oom_kill", LINE, bool(options))
    assert death["bytes"] == pytest.approx(150 << 20, rel=0.25)
    assert "OOM killer" in trace.text("leaks").splitlines()[1]
