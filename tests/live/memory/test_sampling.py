import itertools

import pytest
from harness import TARGETS, assert_refused, eventually, marked_line, run

from tracer.analysis.memory.usage import UsageByKey
from tracer.analysis.replay.scan import scan
from tracer.analysis.replay.view import Selection, View
from tracer.store.reader import Trace

EXACT = {
    "churn(100, 3000)": 300_000,
    "churn(4000, 400)": 1_600_000,
    "churn(50_000, 30)": 1_500_000,
    "churn(1_000_000, 2)": 2_000_000,
}


def test_totals_by_site_lie_within_their_intervals_and_no_other_free_is_sent(live, bare):
    rounds = 100
    trace, times = live.trace(bare(), f"four_sites {rounds}", "--sample-bytes", "32k")
    inside = dict.fromkeys(EXACT, 0)
    # The kernel draws anew for each round, so each is a trial of its own.
    with Trace(str(trace.path)) as opened:
        for since, until in itertools.pairwise(times):
            view = View(opened, Selection(since, until))
            scan(view, usage := UsageByKey(view, ["site"]))
            for row in usage.result():
                inside[row.key["site"].source] += row.interval[0] <= EXACT[row.key["site"].source] <= row.interval[1]
    assert min(inside.values()) >= 0.85 * rounds, inside

    report, totals = trace.json("report"), trace.json("stat")
    assert {row["source"]: row["bytes"] / rounds for row in report["rows"]} == pytest.approx(EXACT, rel=0.15)
    assert totals["allocations"] == pytest.approx(3432 * rounds, rel=0.15)
    rows = trace.allocations()
    assert sum(row["bytes"] * row["weight"] for row in rows) == pytest.approx(totals["allocated_bytes"], rel=1e-3)
    assert len(rows) < 0.04 * 3432 * rounds
    assert ({row["state"] for row in rows}, totals["older_frees"], totals["estimate"]) == ({"freed"}, 0, True)
    assert "estimates, from one sample in 32.0 KiB" in trace.text("report")
    assert "±" in trace.text("stat")


def test_a_leak_is_found_from_samples(live, bare):
    trace, _ = live.trace(bare(), "leak 3", "--sample-bytes", "256k")
    (site,) = trace.json("leaks")["sites"]
    assert site["line"] == marked_line(TARGETS / "bare.py", "# LEAK")
    assert site["live_bytes"] == pytest.approx(30e6, rel=0.35)
    assert site["bytes_per_second_interval"][0] < site["bytes_per_second"] < site["bytes_per_second_interval"][1]


def test_blocks_from_the_census_end_although_they_were_never_sampled(live):
    target = live.start("tensors.py")
    recording = live.record(target, "--sample-bytes", "1G")
    eventually(lambda: recording.trace.json("stat")["census_blocks"])
    target.ask("swap_storages")
    states = {row["bytes"]: row["state"] for row in recording.stop().events("allocation") if row["origin"] == "census"}
    assert (states[3001], states[37 * 8]) == ("freed", "live")


def test_options_that_cannot_go_together_are_refused():
    assert_refused(run("record", "-p", 1, "--budget", "1"), "like 1%", status=2)
    assert_refused(run("record", "-p", 1, "--budget", "1%", "--ops"), "--budget", status=2)
    assert_refused(run("record", "-p", 1, "--sample-bytes", "1M", "--tensors"), "--sample-bytes", status=2)
