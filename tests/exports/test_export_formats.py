"""Each format in the tool that it is for, against `stat`."""

import csv
import json
import pickle
import pickletools
from collections import Counter

import consumers
import duckdb
import made_up
import pytest
from harness import TESTS
from made_up import ESCAPED, HOSTILE, MS, STEPS, export, report

from tracer.reports.sql.schema import TABLES

FILTERS = [(), ("--since", "1.02", "--until", "2.6"), ("--pid", "101"), ("--device", "cuda"), ("--tid", "100")]


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    return made_up.job(tmp_path_factory.mktemp("job") / "job.data")


@pytest.fixture(scope="module")
def hostile(tmp_path_factory):
    return made_up.hostile(tmp_path_factory.mktemp("hostile") / "hostile.data")


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


def chrome_events(path, phase):
    return [event for event in json.loads(path.read_bytes())["traceEvents"] if event["ph"] == phase]


def snapshot_sums(path):
    """Returns the count of allocations, their bytes, and the live bytes that PyTorch's own viewer finds."""
    snapshot = pickle.loads(path.read_bytes())
    sizes = [entry["size"] for entries in snapshot["device_traces"] for entry in entries if entry["action"] == "alloc"]
    folded = consumers.memory_viz().memory(snapshot, format_flamegraph=str)
    return len(sizes), sum(sizes), sum(int(line.rpartition(" ")[2]) for line in folded.splitlines())


def read_parquet(folder, table):
    return duckdb.connect().read_parquet(f"{folder}/{table}/**/*.parquet", hive_partitioning=True)


def table_sums(table):
    return table.filter("counted").aggregate("round(sum(weight)), round(sum(bytes * weight))").fetchall()[0]


@pytest.mark.parametrize("filters", FILTERS)
def test_profiles_have_the_totals_of_stat(job, out, filters):
    stat = report("stat", job, *filters)
    export(job, "pprof", out, *filters)
    types = {"alloc_objects": "allocations", "alloc_space": "allocated_bytes"}
    for kind, key in (types | {"inuse_objects": "live", "inuse_space": "live_bytes"}).items():
        assert consumers.pprof_top(out, kind)[0] == stat[key]
    for measure in ("allocated", "live"):
        options, total = ("--measure", measure, *filters), stat[f"{measure}_bytes"]
        assert consumers.flame_graph_of_folded(export(job, "folded", out, *options))["all"] == total
        assert consumers.flame_graph_of_perf_script(export(job, "perf-script", out, *options))["all"] == total


@pytest.mark.parametrize("filters", FILTERS[:2])
def test_lists_of_events_have_the_totals_of_stat(job, tmp_path, filters):
    stat = report("stat", job, *filters)
    totals = stat["allocations"], stat["allocated_bytes"]
    blocks = [event["args"] for event in chrome_events(export(job, "chrome", tmp_path / "json", *filters), "b")]
    assert (sum(each["weight"] for each in blocks), sum(each["weight"] * each["bytes"] for each in blocks)) == totals
    assert table_sums(duckdb.connect().read_csv(str(export(job, "csv", tmp_path / "csv", *filters)))) == totals
    assert table_sums(read_parquet(export(job, "parquet", tmp_path / "parquet", *filters), "allocations")) == totals


def test_sampled_blocks_count_by_their_weight(tmp_path, out):
    exact = report("stat", made_up.job(tmp_path / "exact.data"))
    sampled = made_up.job(tmp_path / "sampled.data", weight=41)
    totals = exact["allocations"] + 40 * STEPS, exact["allocated_bytes"] + 40 * STEPS * 101
    export(sampled, "pprof", out)
    assert (consumers.pprof_top(out, "alloc_objects")[0], consumers.pprof_top(out, "alloc_space")[0]) == totals
    assert "figures are estimates" in consumers.pprof(out, "-comments")
    assert "Period: 4096" in consumers.pprof(out, "-raw")
    assert consumers.flame_graph_of_perf_script(export(sampled, "perf-script", out))["all"] == totals[1]
    assert table_sums(duckdb.connect().read_csv(str(export(sampled, "csv", out)))) == totals


def test_profiles_of_time_have_the_samples_and_the_self_times_of_ops(job, out):
    export(job, "pprof", out, "--measure", "cpu")
    assert consumers.pprof_top(out, "samples")[0] == report("stat", job)["samples"] == STEPS
    assert consumers.pprof_top(out, "cpu")[1]["step"] == (0, STEPS * 10 * MS)
    export(job, "pprof", out, "--measure", "ops")
    times = {op["name"]: (op["self_ns"], op["total_ns"]) for op in report("report", job)["ops"]}
    assert consumers.pprof_top(out, "self_time")[1] == times
    boxes = consumers.flame_graph_of_folded(export(job, "folded", out, "--measure", "ops"))
    assert boxes == {"all": STEPS * 10 * MS} | {name: total for name, (_, total) in times.items()}
    boxes = consumers.flame_graph_of_perf_script(export(job, "perf-script", out, "--measure", "cpu"))
    assert boxes["step job.py:1"] == STEPS * 10 * MS


def test_a_flame_graph_goes_from_the_caller_to_the_innermost_op(job, out):
    lines = export(job, "folded", out, "--measure", "live").read_text().splitlines()
    assert f"<module> (job.py:20);step (job.py:2);step_op;aten::empty {STEPS << 16}" in lines
    assert f"[before the recording] {3 << 20}" in lines


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_holistic_trace_analysis_finds_the_rank_the_ops_their_shapes_and_the_steps(job, tmp_path):
    rank, events = consumers.holistic_trace_analysis(export(job, "chrome", tmp_path / "trace.json"))
    ops = events[events.s_cat == "cpu_op"]
    assert (rank, len(ops)) == (3, report("stat", job)["ops"])
    outer = ops[ops.s_name == "step_op"]
    assert outer.dur.sum() == STEPS * 10_000
    assert outer.input_dims.iloc[0] == [[4, 8], []]
    assert ops.iteration.max() == made_up.query(job, "SELECT max(step) AS last FROM steps")[0]["last"] > 30


@pytest.mark.parametrize("name", ["ops", "workers", "explain-heap"])
def test_the_spans_of_each_thread_nest_as_perfetto_needs(name, out):
    """Perfetto drops a span that ends after the one around it, and takes thread 0 for the main thread."""
    spans = []
    for event in chrome_events(export(TESTS / f"released/traces/{name}.data", "chrome", out), "X"):
        start_ns, length_ns = round(1000 * event["ts"]), round(1000 * event["dur"])
        spans.append(((event["pid"], event["tid"] or event["pid"]), start_ns, start_ns + length_ns))
    assert len(spans) > 10
    open_ends = {}
    for thread, start_ns, end_ns in sorted(spans, key=lambda span: (span[1], -span[2])):
        around = [each for each in open_ends.get(thread, []) if each > start_ns]
        assert end_ns <= min(around, default=end_ns)
        open_ends[thread] = [*around, end_ns]


def test_every_lifetime_in_a_chrome_trace_ends_and_its_counter_reaches_the_peak(job, out):
    options = ("--since", "1.5", "--until", "3.05", "--pid", "100")
    export(job, "chrome", out, *options)
    begun, ended = ({event["id2"]["local"]: event["ts"] for event in chrome_events(out, phase)} for phase in "be")
    assert begun
    assert begun.keys() == ended.keys() and all(begun[block] <= ended[block] for block in begun)
    levels = [event["args"]["bytes"] for event in chrome_events(out, "C") if event["name"] == "live on cpu"]
    assert max(levels) == report("peak", job, *options)["bytes"]
    assert any(event["name"] == "RSS" for event in chrome_events(out, "C"))


@pytest.mark.parametrize("filters", [("--pid", "100"), ("--pid", "101"), ("--pid", "100", "--since", "1.05")])
def test_a_snapshot_has_the_totals_of_stat_for_each_process(job, out, filters):
    stat = report("stat", job, *filters)
    sums = snapshot_sums(export(job, "snapshot", out, *filters))
    assert sums == (stat["allocations"], stat["allocated_bytes"], stat["live_bytes"])


def test_a_snapshot_keeps_processes_apart_and_gpus_at_their_index(job, out):
    snapshot = pickle.loads(export(job, "snapshot", out).read_bytes())
    places = ["cpu of process 100", "cuda:1 of process 100", "cpu of process 101"]
    assert snapshot["notes"] == [f"device {number} is {place}" for number, place in enumerate(places)]
    assert Counter(segment["device"] for segment in snapshot["segments"]) == {0: STEPS + 1, 1: 1, 2: 2}
    assert "free completed for a 1.0MiB" in consumers.memory_viz().trace(snapshot)
    assert f"segments: {STEPS + 4}" in consumers.memory_viz().segsum(snapshot)
    # Plain data only, in the opcodes that the viewer's JavaScript knows.
    known = "PROTO STOP MARK MEMOIZE BINGET LONG_BINGET BININT LONG1 BINUNICODE EMPTY_LIST APPENDS EMPTY_DICT SETITEMS"
    assert {code.name for code, *_ in pickletools.genops(out.read_bytes())} <= set(known.split())


def test_parquet_of_several_hosts_is_one_data_set_and_a_second_export_replaces_the_first(job, tmp_path, out):
    other = made_up.job(tmp_path / "other.data", host="node-b")
    for trace, *filters in ([job], [other], [other, "--pid", "100"]):
        export(trace, "parquet", out, *filters)
    counts = read_parquet(out, "allocations").aggregate("host, rank, count(*)", "host, rank").order("ALL").fetchall()
    assert counts == [("node-a", 3, 3 * STEPS + 4), ("node-a", None, 2), ("node-b", 3, 3 * STEPS + 4)]
    assert (out / "ops/host=node-b/rank=3").is_dir()
    assert {path.name for path in out.iterdir()} == set(TABLES)
    # Spark and Trino have no unsigned integers.
    types = {str(kind) for table in TABLES for kind in read_parquet(out, table).types}
    assert types <= {"BIGINT", "INTEGER", "DOUBLE", "BOOLEAN", "VARCHAR", "VARCHAR[]"}


def test_traces_of_two_hosts_are_exported_as_one_though_their_pids_are_the_same(job, tmp_path, out):
    both = ("-i", made_up.job(tmp_path / "other.data", host="node-b"))
    total = report("stat", job, *both)["allocated_bytes"]
    assert consumers.pprof_top(export(job, "pprof", out, *both), "alloc_space")[0] == total
    assert len({event["pid"] for event in chrome_events(export(job, "chrome", out, *both), "b")}) == 4
    blocks = read_parquet(export(job, "parquet", tmp_path / "parquet", *both), "allocations").filter("counted")
    assert dict(blocks.aggregate("host, sum(bytes)").fetchall()) == {"node-a": total // 2, "node-b": total // 2}


def test_hostile_names_stay_one_frame_of_a_profile(hostile, out):
    total = report("stat", hostile)["allocated_bytes"]
    assert consumers.pprof_top(export(hostile, "pprof", out), "alloc_space")[1][ESCAPED] == (0, total)
    for form, draw in (
        ("folded", consumers.flame_graph_of_folded),
        ("perf-script", consumers.flame_graph_of_perf_script),
    ):
        boxes = draw(export(hostile, form, out))
        assert boxes["all"] == total
        assert sum("é漢" in name and name.startswith("=1+1") for name in boxes) == 5  # Four lines and the op.
        assert out.read_text().replace("\n", "").replace("\t", "").isprintable()


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_hostile_names_stay_text_in_chrome_traces_and_snapshots(hostile, tmp_path):
    rank, events = consumers.holistic_trace_analysis(export(hostile, "chrome", tmp_path / "trace.json"))
    assert rank == 3 and f"{ESCAPED}_op" in set(events.s_name)
    snapshot = pickle.loads(export(hostile, "snapshot", tmp_path / "snapshot").read_bytes())
    assert {"filename": f"{ESCAPED}.py", "line": 1, "name": ESCAPED} in snapshot["device_traces"][0][0]["frames"]


def test_hostile_names_are_no_formulas_in_csv_and_no_paths_in_parquet(hostile, tmp_path, out):
    for table in ("allocations", "ops", "frames", "processes"):
        lines = export(hostile, "csv", tmp_path / "csv", "--table", table).read_text().splitlines()
        cells = {cell for row in csv.reader(lines) for cell in row}
        assert any(cell.startswith(f"'{ESCAPED}") for cell in cells)
        assert all(cell.isprintable() and not cell.startswith(tuple("=+-@")) for cell in cells)
    kept = HOSTILE.replace("\udcff", r"\udcff")
    rows = read_parquet(export(hostile, "parquet", out), "samples").project("function, host").distinct().fetchall()
    assert rows == [(kept, f"../{kept}")]
    assert {path.name for path in tmp_path.iterdir()} == {"csv", "out"}


def test_an_empty_trace_gives_empty_exports(tmp_path, out):
    empty = made_up.empty(tmp_path / "empty.data")
    for measure in ("allocated", "live", "cpu", "ops"):
        for form in ("folded", "perf-script"):
            assert export(empty, form, out, "--measure", measure).read_bytes() == b""
    assert "alloc_space/bytes" in consumers.pprof(export(empty, "pprof", out), "-raw")
    assert json.loads(export(empty, "chrome", out).read_bytes())["traceEvents"] == []
    assert snapshot_sums(export(empty, "snapshot", out)) == (0, 0, 0)
    assert len(export(empty, "csv", out).read_text().splitlines()) == 1
    assert read_parquet(export(empty, "parquet", tmp_path / "parquet"), "allocations").fetchall() == []
