"""Saved traces of each version of the format still open, with all that they recorded."""

from harness import TESTS, Reports


def test_a_trace_of_format_version_1_opens_whole():
    trace = Reports(TESTS / "data/version-1.data")
    totals = trace.json("stat")
    assert totals["complete"]
    assert len(trace.allocations()) == totals["allocations"] > 0
    assert len(trace.events("op")) == totals["ops"] > 0
    assert trace.json("leaks")["sites"][0]["source"] == "h = torch.tanh(h)  # CULPRIT"


def test_a_trace_of_format_version_1_with_tensors_opens_whole():
    trace = Reports(TESTS / "data/version-1-tensors.data")
    totals = trace.json("stat")
    assert (totals["complete"], totals["allocations"], totals["ops"]) == (True, 998, 3302)
    assert {"0.weight", "0.weight.grad", "0.weight:exp_avg"} <= {row["name"] for row in trace.allocations()}
    assert [[256], [64, 256], [256, 256], [], []] in [op["shapes"] for op in trace.events("op")]
    report = trace.json("leaks")
    assert [(each["line"], each["count"]) for each in report["objects"] if each["kind"] == "accumulating"] == [(13, 30)]
    assert [site["line"] for site in report["sites"]] == [10]


def test_a_trace_of_format_version_1_with_samples_and_windows_opens_whole():
    trace = Reports(TESTS / "data/version-1-budget.data")
    report = trace.json("leaks")
    assert (report["complete"], report["sample_bytes"], report["budget"]["limit"]) == (True, 8192, 0.003)
    assert len(trace.allocations()) == 907
    assert [site["line"] for site in report["sites"]] == [report["post_mortems"][0]["sites"][0]["line"]] == [10]


def test_a_trace_of_format_version_2_opens_whole():
    """tests/example_source wrote it: a tensor of 3 MiB lies in a block of 8 MiB, and there is one span."""
    trace = Reports(TESTS / "data/version-2.data")
    totals = trace.json("stat")
    assert (totals["complete"], totals["allocations"], totals["live_bytes"]) == (True, 4, 8 << 20)
    assert trace.json("query", "SELECT kind, line FROM spans") == {"kind": "arena wait", "line": 25}
