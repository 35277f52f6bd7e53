import time

import pytest
from harness import TARGETS, code_of, marked_line


def test_a_slow_leak_in_the_mlp_loop_is_found_at_its_rate_and_the_healthy_loop_raises_none(live):
    target = live.start("steps.py", "mlp")
    recording = live.record(target, "--budget", "1%")
    target.ask("run_for 15")
    began = time.monotonic_ns()
    rate = target.ask("run_for 30 1000000")
    trace = recording.stop()

    assert trace.json("leaks", "--until", f"@{began}", "--min-growth", "64k")["sites"] == []
    report = trace.json("leaks", "--since", f"@{began}")
    (site,) = report["sites"]
    assert (site["line"], site["kind"]) == (marked_line(TARGETS / "steps.py", "# SLOW LEAK"), "never_freed")
    assert site["bytes_per_second"] == pytest.approx(rate, rel=0.5)
    assert report["growth"]["tensors"] == pytest.approx(30 * rate, rel=0.5)
    budget = trace.json("stat")["budget"]
    assert budget["overhead"] <= budget["limit"] == 0.01
    assert 0 < budget["coverage"] < 0.2
    assert budget["processes"][0]["windows"] > 5
    assert "estimates, from windows" in trace.text("leaks")


def test_blocks_freed_between_windows_are_no_leak_and_the_probes_really_leave(live, bare):
    target = bare()
    pristine = code_of(target.pid, "libc10.so")
    recording = live.record(target, "--budget", "2%")
    target.tell("busy_queue 12")
    breakpoints = set()
    for _ in range(40):
        breakpoints.add(sum(a != b for a, b in zip(pristine, code_of(target.pid, "libc10.so"), strict=True)))
        time.sleep(0.1)
    target.answer()
    trace = recording.stop()
    # Between windows, only the two probes that see a refused allocation stay attached.
    assert min(breakpoints) == 2
    queued = trace.of_size(20_000)
    assert len({row["address"] for row in queued}) > 10
    assert [row["state"] for row in queued].count("unknown") > 10
    assert trace.json("leaks")["sites"] == []


def test_a_quiet_process_is_never_detached_from(live, bare):
    trace, _ = live.trace(bare(), "leak 2", "--budget", "5%")
    report = trace.json("leaks")
    assert (report["budget"]["coverage"], report["estimate"]) == (1, False)
    assert len(trace.allocations()) == report["sites"][0]["live_blocks"] == 200


def test_every_refusal_is_recorded_and_what_was_live_is_marked_as_an_estimate(live, bare):
    trace, _ = live.trace(bare(), "fail_while_busy 20", "--budget", "1%")
    report = trace.json("stat")
    assert report["budget"]["coverage"] < 0.5
    assert [(each["device"], each["bytes"]) for each in report["out_of_memory"]] == [("cuda:0", 1 << 30)] * 20
    assert (report["out_of_memory"][-1]["diagnosis"]["estimate"], report["post_mortems"]) == (True, [])
