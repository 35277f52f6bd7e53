"""Compares `record --heap` with tracemalloc and memray, and follows its rows into every report."""

import json
import pickle
from collections import Counter

import pytest
from harness import TARGETS, output_of, python_frames
from heaps import record_heap

ARRAYS = TARGETS / "arrays.py"


def test_numpys_blocks_equal_tracemallocs(live):
    trace, expected = live.trace(live.start(ARRAYS), "churn 1500", "--heap")
    rows = [row for row in trace.allocations() if (row["domain"], row["state"]) == ("numpy", "live")]
    lines = (next(line for file, line, _ in python_frames(row) if file == str(ARRAYS)) for row in rows)
    assert len(expected) > 300
    assert Counter(zip((row["bytes"] for row in rows), lines, strict=True)) == Counter(map(tuple, expected))


def test_a_tensor_in_an_array_counts_once_and_plain_record_has_no_array(live):
    target = live.start(ARRAYS)
    for options, expected in (([], {"tensor": 1 << 18}), (["--heap"], {"tensor": 1 << 18, "numpy": 3 << 18})):
        trace, _ = live.trace(target, "wrap", "--no-census", *options)
        sizes = {row["domain"]: row["live_bytes"] for row in trace.json("report", "-s", "domain")["rows"]}
        assert {name: sizes[name] for name in sizes.keys() & {"tensor", "numpy"}} == expected


@pytest.fixture(scope="module")
def leaking(module_live):
    """Gives the trace of a leak through malloc, the line that memray blames, and its bytes a second."""
    target = module_live.start(ARRAYS)
    line, size = target.ask("by_memray 100")
    target.tell("leak_until_told")
    trace = record_heap(module_live, target, "malloc")
    return trace, line, size * target.ask()


def test_the_top_malloc_site_is_memrays(leaking):
    trace, line, rate = leaking
    site = trace.json("leaks")["sites"][0]
    assert (site["file"], site["line"], site["domain"], site["estimate"]) == (str(ARRAYS), line, "malloc", True)
    assert site["bytes_per_second"] == pytest.approx(rate, rel=0.3)


def test_no_report_has_more_from_malloc_than_the_process_gained(leaking):
    trace, line, _ = leaking
    peak = trace.json("peak")
    assert peak["sites"][0]["line"] == line
    assert peak["bytes"] < 1.25 * trace.json("leaks")["growth"]["total"]


def test_sql_and_the_exports_have_the_same_bytes_as_report(leaking, tmp_path):
    trace, line, _ = leaking
    rows = trace.json("report", "-s", "domain")["rows"]
    size = next(row["live_bytes"] for row in rows if row["domain"] == "malloc")
    total = sum(row["live_bytes"] for row in rows)
    query = "SELECT sum(bytes * weight) AS size FROM allocations WHERE domain = 'malloc' AND kept AND state = 'live'"
    assert json.loads(trace.text("query", "--json", query))["size"] == pytest.approx(size, rel=0.001)
    trace.text("export", "-f", "snapshot", "-o", tmp_path / "snapshot")
    segments = pickle.loads((tmp_path / "snapshot").read_bytes())["segments"]
    assert sum(each["total_size"] for each in segments) == pytest.approx(total, rel=0.001)
    assert len({each["address"] for each in segments}) == len(segments)
    assert f"arrays.py:{line}" in trace.text("export", "-f", "folded", "-o", "-")


def test_diff_shows_the_growth_as_new(leaking, module_live):
    trace, line, _ = leaking
    quiet, _ = module_live.trace(module_live.start(ARRAYS), "wrap", "--heap")
    sites = json.loads(output_of("diff", "--json", quiet.path, trace.path))["sites"]
    assert max(sites, key=lambda each: each["growth_bytes"]["change"])["line"] == line
