"""One real recording, through every export that is not a page."""

import pickle

import consumers
import pytest
from made_up import export, query, report

import tensorsnoop

STEPS = 6


@pytest.fixture(scope="module")
def trace(module_live):
    return module_live.trace(module_live.start("steps.py", "mlp"), f"run {STEPS}", "--tensors")[0].path


@pytest.fixture(scope="module")
def stat(trace):
    return report("stat", trace)


def test_profiles_of_a_training_loop_have_the_totals_of_stat(trace, stat, tmp_path):
    out = tmp_path / "out"
    total, functions = consumers.pprof_top(export(trace, "pprof", out), "alloc_space")
    assert total == functions["run"][1] == stat["allocated_bytes"]
    assert consumers.pprof_top(out, "inuse_space")[0] == stat["live_bytes"]
    assert consumers.flame_graph_of_folded(export(trace, "folded", out))["all"] == total
    assert consumers.flame_graph_of_perf_script(export(trace, "perf-script", out))["all"] == total


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_pytorchs_tools_read_a_training_loop(trace, stat, tmp_path):
    _, events = consumers.holistic_trace_analysis(export(trace, "chrome", tmp_path / "trace.json"))
    assert (events.s_cat == "cpu_op").sum() == stat["ops"]
    assert events[events.s_name == "aten::linear"].input_dims.iloc[0] == [[16, 64], [64, 64], [64]]
    assert events.s_name.str.startswith("ProfilerStep#").sum() == STEPS - 1
    snapshot = pickle.loads(export(trace, "snapshot", tmp_path / "snapshot").read_bytes())
    folded = consumers.memory_viz().memory(snapshot, format_flamegraph=str)
    assert sum(int(line.rpartition(" ")[2]) for line in folded.splitlines()) == stat["live_bytes"]


def test_tables_of_a_training_loop_have_its_totals_and_names(trace, stat):
    (sums,) = query(
        trace, "SELECT count(*) AS allocations, sum(bytes) AS allocated_bytes FROM allocations WHERE counted"
    )
    assert sums.items() <= stat.items()
    with tensorsnoop.open(trace) as opened:
        gradients = opened.sql("SELECT DISTINCT bytes, module FROM allocations WHERE name = '4.weight.grad'")
        assert gradients.fetchall() == [(10 * 64 * 4, "4")]
        assert opened.table("tensors").filter("state = 'freed' AND phase = 'forward'").fetchall()
