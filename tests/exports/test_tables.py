"""`query` and the Python API."""

import json
import os
import re
import signal
import sys
import tempfile

import made_up
import numpy as np
import pytest
from harness import COMMAND, TESTS, Started, assert_refused, run
from made_up import ESCAPED, MS, START, STEPS, command, query, report

import tensorsnoop


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    return made_up.job(tmp_path_factory.mktemp("job") / "job.data")


@pytest.fixture(scope="module")
def trace(job):
    with tensorsnoop.open(job) as trace:
        yield trace


@pytest.mark.parametrize("filters", [(), ("--since", "1.02", "--until", "2.6", "--tid", "100")])
def test_allocations_are_those_that_script_lists(job, filters):
    events = map(json.loads, command("script", "-i", job, "--json", *filters).splitlines())
    keys = ("id", "pid", "tid", "device", "address", "bytes", "alloc_ns", "free_ns", "state", "source", "origin", "ops")
    listed = [{key: event[key] for key in keys} for event in events if event["type"] == "allocation"]
    assert query(job, f"SELECT {', '.join(keys)} FROM allocations ORDER BY id", *filters) == listed


def test_each_table_has_what_was_recorded(trace):
    def rows(sql):
        return trace.sql(sql).fetchall()

    labels = rows("SELECT tensor_id, category, name, module, host, rank FROM allocations WHERE origin = 'census'")
    assert labels == [(1, "parameter", "step.weight", "step", "node-a", 3)]
    leak = rows("SELECT DISTINCT site, function, op, phase FROM allocations WHERE bytes = 65536")
    assert leak == [("job.py:2", "step", "step_op", "forward")]
    ops = rows("SELECT DISTINCT name, depth, self_ns, shapes, dtypes FROM ops ORDER BY depth")
    assert ops == [("step_op", 0, 8 * MS, "[[4, 8], []]", '["float32", null]'), ("aten::empty", 1, 2 * MS, None, None)]
    objects = rows("SELECT line, state, destroyed_ns FROM tensors ORDER BY id")
    assert objects == [(1, "freed", START + 3000 * MS), (2, "live", None)]
    assert rows("SELECT mode(end_ns - start_ns), mode(growth_bytes) FROM steps") == [(100 * MS, 65536)]
    assert rows("SELECT count(*), sum(cpu_ns), any_value(line) FROM samples") == [(STEPS, STEPS * 10 * MS, 1)]
    assert rows("SELECT name, min(bytes) FROM gauges GROUP BY name") == [("anonymous", 9 << 20)]
    assert rows("SELECT bytes, site FROM out_of_memory") == [(1 << 50, "job.py:1")]
    assert rows("SELECT pid, rank, ending FROM processes ORDER BY pid") == [(100, 3, None), (101, None, "exit")]
    frames = rows("SELECT f.function FROM stacks s JOIN frames f USING (stack_id) WHERE s.line = 2 ORDER BY depth")
    assert frames == [("step",), ("<module>",)]
    assert rows("SELECT start_ns + epoch_offset_ns, estimate FROM recordings") == [(18 * 10**17, False)]


def test_the_manual_names_every_column_and_its_queries_run(trace):
    manual = (TESTS.parent / "docs/tables.md").read_text()
    for table in tensorsnoop.TABLES:
        assert not [name for name in (table, *trace.table(table).columns) if f"`{name}`" not in manual]
    queries = re.findall(r'tensorsnoop query "([^"]+)"', manual)
    assert queries
    for sql in queries:
        trace.sql(sql).fetchall()


def test_arrays_are_in_order_with_nulls_masked(trace, job):
    blocks = trace.arrays("allocations", "id", "bytes", "counted", "alloc_ns")
    assert (np.diff(blocks["id"]) > 0).all() and blocks["bytes"].dtype == np.int64
    assert blocks["bytes"][blocks["counted"]].sum() == report("stat", job)["allocated_bytes"]
    assert np.flatnonzero(blocks["alloc_ns"].mask).tolist() == [0]
    assert all(list(trace.arrays(table)) == trace.table(table).columns for table in tensorsnoop.TABLES)


def test_the_api_reads_several_traces_as_one(job, tmp_path):
    made_up.job(tmp_path / "other.data", host="node-b")
    with tensorsnoop.open([job, tmp_path]) as trace:
        assert dict(trace.sql("SELECT host, count(*) FROM samples GROUP BY host").fetchall()) == {
            "node-a": STEPS,
            "node-b": STEPS,
        }


def test_the_api_explains_its_errors_and_leaves_no_files(job, tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    with pytest.raises(tensorsnoop.Error, match="there is no trace"):
        tensorsnoop.open(tmp_path / "missing")
    with tensorsnoop.open(job) as trace:
        with pytest.raises(tensorsnoop.Error, match="The tables are allocations"):
            trace.table("blocks")
        with pytest.raises(tensorsnoop.Error, match="no column 'size'"):
            trace.arrays("allocations", "size")
    with pytest.raises(tensorsnoop.Error, match="closed"):
        trace.sql("FROM ops")
    assert not list(tmp_path.iterdir())


def test_the_api_needs_nothing_of_capture_torch_or_pandas(job):
    program = f"""
import sys
sys.modules.update(dict.fromkeys(["bcc", "torch", "pandas", "pyarrow", "probes", "tracer.capture"]))
import tensorsnoop
ops = tensorsnoop.open({str(job)!r}).table("ops")
print(len(ops.fetchall()), len(tensorsnoop.open({str(job)!r}).arrays("allocations")["ops"]))
"""
    result = run("-c", program, command=[sys.executable])
    assert (result.stdout.split(), result.stderr) == ([str(2 * STEPS), str(3 * STEPS + 6)], "")


def test_a_table_aligns_numbers_and_json_has_plain_values(job):
    sql = "SELECT line, sum(bytes) AS total, any_value(ops) AS ops FROM allocations GROUP BY 1 ORDER BY 2 DESC LIMIT 2"
    assert command("query", "-i", job, "-", input=sql).splitlines() == [
        "# line     total  ops",
        '     1  41943040  ["step_op", "aten::empty"]',
        "     -   3145728  -",
    ]
    odd = "SELECT 1.5 a, 'nan'::DOUBLE a, (1::HUGEINT << 70) b, DATE '2020-01-02' c, {'x': [1]} d, now() > now() e"
    assert query(job, odd) == [{"a": 1.5, "a_1": None, "b": 1 << 70, "c": "2020-01-02", "d": {"x": [1]}, "e": False}]
    assert {row["name"] for row in query(job, "SHOW TABLES")} == set(tensorsnoop.TABLES)


def test_bad_sql_gives_one_clear_error(job):
    assert_refused(run("query", "-i", job, "SELECT byte FROM allocations"), '"byte" not found', "bytes")
    mistakes = {"SELEC 1": "syntax error", "FROM blocks": "The tables are", "SELECT name::INT FROM ops": "convert"}
    for sql, words in mistakes.items():
        with pytest.raises(tensorsnoop.Error, match=words):
            query(job, sql)


def test_ctrl_c_ends_a_long_query_and_leaves_no_files(job, tmp_path):
    """The first rows come at once, and the last would take hours."""
    sql = "FROM range(1000000000000) WHERE range < 500000 OR hash(range) = 1"
    running = Started([*COMMAND, "query", "-i", job, sql], env=os.environ | {"TMPDIR": str(tmp_path)})
    try:
        running.out.until("# ")
        running.popen.send_signal(signal.SIGINT)
        assert running.wait() != 0 and "Traceback" not in running.err.rest()
    finally:
        running.kill()
    assert not list(tmp_path.iterdir())


def test_hostile_names_stay_text(tmp_path):
    hostile, sql = made_up.hostile(tmp_path / "hostile.data"), "SELECT DISTINCT function FROM samples"
    assert command("query", "-i", hostile, sql) == f"# function\n  {ESCAPED}\n"
    assert query(hostile, sql) == [{"function": made_up.HOSTILE.replace("\udcff", r"\udcff")}]


def test_an_empty_trace_has_empty_tables(tmp_path):
    empty = made_up.empty(tmp_path / "empty.data")
    assert command("query", "-i", empty, "SELECT id, bytes FROM allocations") == "# id  bytes\n"
    with tensorsnoop.open(empty) as trace:
        assert {table for table in tensorsnoop.TABLES if trace.table(table).fetchall()} == {"stacks", "recordings"}
