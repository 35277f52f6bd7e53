"""Names, modules and lines of a model from `from_pretrained`, and of functions under torch.compile."""

import json
import os
import re
import time
from collections import Counter

import pytest
from conftest import TARGET_PYTHON
from harness import TARGETS, eventually, marked_line, output_of, python_frames
from made_up import query, report

PRETRAINED, COMPILED = TARGETS / "pretrained.py", TARGETS / "compiled.py"


def live_by(trace, key):
    rows = report("report", trace.path, "--sort", key)["rows"]
    return {row["tensor" if key == "name" else key]: row["live_bytes"] for row in rows}


def assert_named(tensors, by_name, by_module, by_layer):
    assert {name: by_name.get(name) for name in tensors} == {name: size for name, (_, _, size) in tensors.items()}
    modules, layers = Counter(), Counter()
    for module, _, size in tensors.values():
        modules[module] += size
        layers[re.sub(r"(transformer\.h\.\d)\..*", r"\1", module)] += size
    assert {module: by_module[module] for module in modules} == modules
    assert {layer: by_layer[layer] for layer in layers} == layers
    assert "transformer.h.1" in layers


def assert_named_in_trace(tensors, trace):
    assert_named(tensors, *(live_by(trace, key) for key in ("name", "module", "layer")))


@pytest.fixture(scope="module")
def trained(module_live):
    target = module_live.start(PRETRAINED)
    target.ask("load")
    target.ask("train 1")
    return target


@pytest.fixture(scope="module")
def recorded(module_live, trained):
    """The job trains while the recorder attaches, so that some steps come before the census is in."""
    recording = module_live.launch("-p", trained.pid, "--tensors")
    while "tensorsnoop: attached" not in recording.err.so_far():
        trained.ask("train 1")
        time.sleep(0.5)
    trained.ask("train 2")
    trained.ask("allocate_through_a_wrapper")
    return recording.stop(), trained.ask("tensors")


def test_the_census_names_each_tensor_of_a_mapped_checkpoint(trained):
    tensors = trained.ask("tensors")
    census = json.loads(output_of("census", "-p", trained.pid, "--json", "--sort", "layer"))
    pieces = [piece for storage in census["storages"] for piece in storage["parts"] or [storage]]
    by_module = Counter()
    for piece in pieces:
        by_module[piece["module"]] += piece["bytes"]
    by_layer = {row["layer"]: row["bytes"] for row in census["rows"]}
    assert_named(tensors, {piece["name"]: piece["bytes"] for piece in pieces}, by_module, by_layer)
    assert sum(by_layer.values()) == census["bytes"]
    (mapped,) = [each for each in census["storages"] if each["parts"]]
    parts = {part["name"]: [part["module"], part["address"], part["bytes"]] for part in mapped["parts"]}
    assert parts == {name: own for name, own in tensors.items() if name.endswith(("weight", "bias"))}


def test_a_late_recording_names_each_tensor_and_every_gradient(recorded):
    trace, tensors = recorded
    assert_named_in_trace(tensors, trace)
    # The first step may have begun before all probes were live.
    first_update = "SELECT min(alloc_ns) FROM allocations WHERE phase = 'optimizer'"
    sql = f"SELECT DISTINCT name FROM allocations WHERE category = 'gradient' AND alloc_ns > ({first_update})"
    assert {row["name"] for row in query(trace.path, sql)} == {name for name in tensors if name.endswith(".grad")}
    for key in ("name", "layer"):
        peak = report("peak", trace.path, "--sort", key)
        assert sum(row["bytes"] for row in peak["rows"]) == peak["bytes"]


def test_decorators_are_neither_sites_nor_callers(recorded):
    trace, _ = recorded
    rows = trace.json("report", "-g")["rows"]
    assert [row["line"] for row in rows if row["bytes"] == 4 * 12_345] == [marked_line(PRETRAINED, "# WRAPPED")]

    def callers(nodes):
        return [each for node in nodes for each in (node, *callers(node["callers"]))]

    shown = callers(rows)
    assert {marked_line(PRETRAINED, "# TRAIN")} == {each["line"] for each in shown if each["name"] == "train"}
    assert "forward" in {each["name"] for each in shown}
    assert [each for each in shown if each["name"] == "wrapper"] == []
    wrappers = query(trace.path, "SELECT DISTINCT file FROM frames WHERE function = 'wrapper'")
    assert {os.path.basename(row["file"]) for row in wrappers} >= {"generic.py", "pretrained.py"}


def test_a_launched_job_names_the_weights_in_the_mapped_file_and_those_that_left_it(live):
    recording = live.launch("--tensors", "--", TARGET_PYTHON, PRETRAINED).attached()
    for request in ("load", "copy_a_layer", "train 2"):
        recording.ask(request)
    tensors = recording.ask("tensors")
    eventually(lambda: live_by(recording.trace, "name").keys() >= tensors.keys())
    assert_named_in_trace(tensors, recording.trace)


@pytest.fixture(scope="module")
def cache(module_live):
    return os.environ | {"TORCHINDUCTOR_CACHE_DIR": str(module_live.folder / "inductor"), "PYTHONPATH": str(TARGETS)}


@pytest.fixture(scope="module")
def compiled(module_live, cache):
    target = module_live.start(COMPILED, env=cache)
    for request in ("step", "call twin", "call other_twin"):
        target.ask(request)
    return target


def assert_lines_of_a_step(trace, program):
    rows = trace.json("report", "--sort", "site,phase")["rows"]
    found = {(row["phase"], row["line"], row["name"]): row["bytes"] for row in rows if row["file"] == str(program)}
    products = {"FIRST": ("block", 8, 11), "SECOND": ("helper", 11, 13), "THIRD": ("block", 13, 17)}
    for mark, (name, inputs, outputs) in products.items():
        line = marked_line(program, f"# {mark}")
        assert found["forward", line, name] == 4 * 100 * outputs
        assert found["backward", line, name] == 4 * (100 * inputs + inputs * outputs)


def test_compiled_blocks_have_the_line_of_their_op_forward_and_backward(live, compiled):
    trace, _ = live.trace(compiled, "step")
    assert_lines_of_a_step(trace, COMPILED)
    (row,) = [row for row in trace.json("report", "-g", "--sort", "site,phase")["rows"] if row["bytes"] == 400 * 13]
    (inlined,) = row["callers"]
    assert [inlined["line"], inlined["callers"][0]["line"]] == [
        marked_line(COMPILED, m) for m in ("# HELPER", "# STEP")
    ]


def test_compiled_blocks_have_categories(live, compiled):
    trace, _ = live.trace(compiled, "step", "--tensors")
    categories = {(row["phase"], row["bytes"] // 4): row["category"] for row in trace.allocations()}
    assert {categories["forward", 100 * width] for width in (11, 13, 17)} == {"activation"}
    assert {categories["backward", size] for size in (8 * 11, 11 * 13, 13 * 17)} == {"gradient"}


def test_a_function_never_gets_the_lines_of_another_with_the_same_graph(live, compiled):
    recording = live.record(compiled)
    compiled.ask("call twin")
    compiled.ask("call other_twin")
    first, second = ([frame[1:] for frame in python_frames(row)] for row in recording.stop().allocations())
    assert first[0] == (marked_line(COMPILED, "# TWIN"), "twin")
    # The second function may have its own line or, failing that, its caller's.
    assert second[0] == (marked_line(COMPILED, "# OTHER"), "other_twin") or second[0][1] == "call"


def test_lines_from_inductors_cache_follow_a_program_that_was_edited_and_moved(live, compiled, cache, tmp_path):
    program = tmp_path / COMPILED.name
    program.write_text("# A new first line.\n" + COMPILED.read_text())
    target = live.start(program, env=cache)
    target.ask("step")
    assert_lines_of_a_step(live.trace(target, "step")[0], program)
