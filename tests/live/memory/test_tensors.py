"""`record --tensors`, against torch.profiler's memory timeline and against programs that know their tensors."""

import json
import re
from collections import Counter, defaultdict

import pytest
from harness import CASES, TARGETS, assert_refused, marked_line, output_of, python_frames, run

PROGRAM = TARGETS / "tensors.py"
WEIGHT = "encoder.layers.0.weight"


def groups(ids):
    """Returns the sets of positions that share an ID, so that two ways of numbering can be compared."""
    members = defaultdict(list)
    for at, each in enumerate(ids):
        members[each].append(at)
    members.pop(None, None)
    return sorted(members.values())


@pytest.mark.parametrize("workload", ["mlp", "convnet", "transformer"])
def test_ids_shapes_categories_and_steps_agree_with_the_profiler(live, workload):
    target = live.start("steps.py", workload)
    recording = live.record(target, "--tensors")
    # One step: over several, the profiler takes the optimizer's temporaries for parameters and activations.
    profiled = target.ask("memory_profile 1")
    target.ask("run 4")
    trace, blocks = recording.stop(), profiled["blocks"]
    every_row = trace.allocations()
    rows = every_row[: len(every_row) // 5]
    assert [[row["address"], row["bytes"]] for row in rows] == [block[:2] for block in blocks]
    assert not any(trace.json("stat")["losses"].values())

    our_ids, their_ids = [], []
    for row, (_, _, their_id, _) in zip(rows, blocks, strict=True):
        # The profiler has no ID for a tensor that was never an op's input, such as a result that is dropped.
        if their_id is None:
            continue
        # It gives one ID to unrelated tensors that began with no storage, as each layer norm's scratch tensor does.
        is_scratch = row["ops"][-1:] == ["aten::resize_"] and row["category"] == "temporary"
        our_ids.append(row["tensor_id"])
        their_ids.append(object() if is_scratch else their_id)
    assert our_ids
    assert groups(our_ids) == groups(their_ids)

    ops = sorted(trace.events("op"), key=lambda op: op["start_ns"])
    assert [[op["name"], op["shapes"]] for op in ops] == 5 * profiled["ops"]

    pairs = Counter()
    for row, block in zip(rows, blocks, strict=True):
        pairs[row["category"], block[3]] += row["bytes"]
    agreeing = sum(size for (ours, theirs), size in pairs.items() if ours == theirs)
    print(f"categories agree for {agreeing / pairs.total():.2%} of bytes: {pairs}")
    assert agreeing >= 0.95 * pairs.total(), pairs

    starts = [row["alloc_ns"] for row in every_row[len(rows) :: len(rows)]]
    (loop,) = trace.json("steps", "--since", f"@{starts[0]}")["loops"]
    # The first step may be missed: its stack can differ until the interpreter has specialised the calls.
    expected = [(at, len(rows)) for at in starts[:3]]
    assert [(step["start_ns"], step["allocations"]) for step in loop["steps"]] in (expected, expected[1:])
    assert {step["growth_bytes"] for step in loop["steps"]} == {0}
    assert {step["peak_bytes"] for step in loop["steps"]} == {trace.json("peak")["bytes"]}


@pytest.fixture(scope="module")
def target(module_live):
    return module_live.start("tensors.py")


@pytest.fixture(scope="module")
def recorded(module_live, target):
    recording = module_live.record(target, "--tensors")
    requests = (
        "swap_storages",
        "call_with_shapes",
        "train 3",
        "leak_objects 7",
        "keep_objects",
        "take_the_places_of_the_dead",
    )
    answers = {request: target.ask(request) for request in requests}
    return recording.stop(), answers


def test_a_tensor_keeps_its_id_through_new_storages_and_shares_it_with_no_other(recorded):
    trace, answers = recorded
    ids = defaultdict(list)
    for row in trace.events("allocation"):
        ids[row["bytes"]].append(row["tensor_id"])
    families = [{*ids[1001], *ids[1002], *ids[1003]}, {*ids[2001], *ids[2002], *ids[2003]}, {*ids[3001], *ids[3002]}]
    assert [len(family) for family in families] == [1, 1, 1]
    assert len(ids[3001]) == 1
    assert len(set.union(*families, ids[4001]) - {None}) == 3 + answers["swap_storages"]


def test_optional_list_boxed_and_long_arguments_have_their_shapes(recorded):
    ops = {}
    for op in recorded[0].events("op"):
        ops.setdefault(op["name"], op)
    assert ops["aten::cat"]["shapes"] == [[[2, 3], [1, 3]], []]
    assert ops["aten::index"]["shapes"] == [[2, 3], [None, [4]]]
    assert ops["aten::index"]["dtypes"] == ["float32", [None, "int64"]]
    assert ops["aten::layer_norm"]["shapes"] == [[2, 3], [], [], [3], [], []]
    assert (ops["aten::neg"]["shapes"], ops["aten::neg"]["dtypes"]) == ([[1, 2, 1, 2, 1, 2, 3]], ["float16"])
    assert ops["aten::stack"]["shapes"] == [[[2, 3], [2, 3]], []]
    assert ops["aten::_foreach_neg"]["shapes"] == [[[2, 3]] * 128]
    rows = recorded[0].json("report", "--sort", "op,shape")["rows"]
    assert [row["bytes"] for row in rows if row["op"] == "aten::cat"] == [36]


def test_a_name_never_passes_to_a_newer_tensor_at_the_same_address(recorded):
    trace, answers = recorded
    rows = [row for row in trace.events("allocation") if row["bytes"] in (37 * 31 * 4, 36 * 31 * 4)]
    line = {row["id"]: python_frames(row)[0][1] for row in rows if row["stack"]}
    impostors = [row for row in rows if line.get(row["id"]) == marked_line(PROGRAM, "# IMPOSTORS")]
    assert {row["address"] for row in impostors} & set(answers["take_the_places_of_the_dead"]["blocks"])
    assert answers["take_the_places_of_the_dead"]["objects"]
    assert {(row["name"], row["category"]) for row in impostors} == {(None, None)}
    assert len({row["tensor_id"] for row in impostors}) == 200

    def lives(name):
        return [(row["origin"], row["state"], row["category"]) for row in rows if row["name"] == name]

    assert lives(WEIGHT) == [("census", "freed", "parameter"), ("traced", "live", "parameter")]
    assert lives(f"{WEIGHT}:exp_avg") == [("census", "freed", "optimizer_state"), ("traced", "live", "optimizer_state")]
    gradients = [
        ("census", "freed", "gradient"),
        *[("traced", "freed", "gradient")] * 4,
        ("traced", "live", "gradient"),
    ]
    assert lives(f"{WEIGHT}.grad") == gradients


def test_reports_sort_by_category_module_and_phase(recorded):
    trace, _ = recorded
    rows = trace.json("report", "--sort", "category,module,phase")["rows"]
    sizes = {(row["category"], row["module"], row["phase"]): row["bytes"] for row in rows}
    assert sizes["activation", "encoder.layers.1", "forward"] == 5 * 5 * 37 * 4
    assert sizes["gradient", "encoder.layers.0", "backward"] == 5 * 37 * 31 * 4
    assert sizes["optimizer_state", "encoder.layers.0", "optimizer"] == 2 * 37 * 31 * 4 + 4
    peak = trace.json("peak", "--sort", "name")
    assert {row["tensor"]: row["bytes"] for row in peak["rows"]}["scale"] == 37 * 8
    assert sum(row["bytes"] for row in peak["rows"]) == peak["bytes"]


def test_census_and_why_give_the_names(recorded, target):
    storages = json.loads(output_of("census", "-p", target.pid, "--json"))["storages"]
    expected = {WEIGHT: "parameter", "scale": "parameter", f"{WEIGHT}.grad": "gradient"}
    expected |= {f"{WEIGHT}:{name}": "optimizer_state" for name in ("step", "exp_avg", "exp_avg_sq")}
    assert {each["name"]: each["category"] for each in storages if each["name"]} == expected
    holders = json.loads(output_of("why", "-p", target.pid, "--json"))["holders"]
    assert {name for holder in holders for name in holder["names"]} == expected.keys()


def test_meta_tensors_leak_as_objects_with_no_bytes_and_weak_references_keep_none(recorded):
    trace, _ = recorded
    objects = trace.json("leaks", "--within", "leak_objects")["objects"]
    assert [(each["line"], each["count"]) for each in objects] == [(marked_line(PROGRAM, "# META"), 7)]
    assert trace.json("peak")["bytes"] < 2 << 20
    assert run("leaks", "-i", trace.path, "--within", "leak_objects", "--fail-over", "0").returncode == 3
    assert run("leaks", "-i", trace.path, "--within", "call_with_shapes", "--fail-over", "0").returncode == 0
    assert_refused(run("leaks", "-i", trace.path, "--within", "exprot"), "exprot")


def test_objects_have_the_device_of_their_block_and_stay_if_they_have_none(recorded):
    kept = {marked_line(PROGRAM, mark) for mark in ("# VIEW", "# DETACHED", "# NOWHERE")}

    def lines(device):
        return kept & {each["line"] for each in recorded[0].json("leaks", "--device", device)["objects"]}

    assert lines("cpu") == kept
    assert lines("cuda") == {marked_line(PROGRAM, "# NOWHERE")}


def test_the_fakes_that_export_leaves_behind_are_told_from_torchs_own(live):
    path = CASES / "export_fake_tensors.py"
    target = live.start(path, 100)
    trace = live.record(target, "--tensors", "-d", 3).finish()
    target.kill()
    report = trace.json("leaks", "--within", "export")
    leaked, *others = report["objects"]
    assert (leaked["file"], leaked["line"]) == (str(path), marked_line(path, "return x * 2"))
    assert (leaked["kind"], leaked["by_torch"]) == ("accumulating", False)
    assert "export" in [frame["name"] for frame in leaked["stack"]]
    assert others
    assert all(each["by_torch"] or each["count"] < leaked["count"] for each in others)
    assert report["sites"] == []
    assert trace.json("peak")["bytes"] < 1000
    assert re.search(r"pile up.*\n.*return x \* 2", trace.text("leaks", "--within", "torch.export.export"))


def test_objects_whose_ends_may_have_been_lost_are_no_leak(live):
    target = live.start("steps.py", "mlp")
    trace, _ = live.trace(target, "run 300", "--tensors", "--buffer-size", "64k")
    report = trace.json("leaks")
    assert report["losses"]["tensors"]
    assert [each for each in report["objects"] if each["kind"] == "accumulating"] == []
    ids = Counter(row["tensor_id"] for row in trace.allocations() if row["tensor_id"])
    assert max(ids.values()) == 1
