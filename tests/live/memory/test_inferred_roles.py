"""What `peak` says of a plain recording, against the model itself and against `record --tensors`."""

from collections import Counter

import pytest
from conftest import TARGET_PYTHON
from harness import TARGETS, assert_refused, run

ROLES = ("parameter", "gradient", "optimizer_state", "activation")


def at_peak(trace, key, *categories):
    sizes = Counter()
    for row in trace.json("peak", "--sort", f"category,{key}")["rows"]:
        if row["category"] in categories:
            sizes[row["tensor" if key == "name" else key]] += row["bytes"]
    return sizes


def recorded(live, target, request, *options):
    recording = live.record(target, *options)
    recording.await_census()
    target.ask(request)
    return recording.stop()


# mlp peaks in its optimizer's step, and convnet early in its backward pass.
@pytest.mark.parametrize("workload", ["mlp", "convnet"])
def test_roles_and_modules_are_those_that_following_tensors_gives(live, workload):
    target = live.start("steps.py", workload)
    plain, followed = (recorded(live, target, "run 2", *options) for options in ([], ["--tensors"]))
    assert at_peak(followed, "category", *ROLES).keys() >= {"parameter", "gradient", "optimizer_state"}
    assert at_peak(plain, "category", *ROLES) == at_peak(followed, "category", *ROLES)
    for key, roles in (("module", ["activation"]), ("name", ["parameter", "optimizer_state"])):
        assert at_peak(plain, key, *roles) == at_peak(followed, key, *roles)
    assert [each.json("peak")["are_categories_inferred"] for each in (plain, followed)] == [True, False]
    assert "`record --tensors` sees them" in plain.text("peak")
    assert_refused(run("peak", "-i", plain.path, "--sort", "shape"), "cannot be sorted by shape")


def test_a_peak_in_the_last_node_has_every_gradient_and_not_what_that_node_took(live):
    recording = live.launch("--", TARGET_PYTHON, TARGETS / "embedding.py")
    recording.out.until("READY")
    recording.ask("train 2")
    recording.await_names()
    sizes = recording.ask("sizes")
    recording.popen.stdin.close()
    trace = recording.finish()
    assert at_peak(trace, "name", "parameter") == sizes
    assert at_peak(trace, "category", "gradient", "optimizer_state") == dict.fromkeys(
        ["gradient", "optimizer_state"], sum(sizes.values())
    )
    assert at_peak(trace, "category", "autograd_detail").total() >= 8 * 32 * 4


def test_a_job_that_calls_no_module_has_no_categories(live):
    trace = recorded(live, live.start("steps.py", "errors"), "run 1")
    assert not trace.json("peak")["are_categories_inferred"]
    assert_refused(run("peak", "-i", trace.path, "--sort", "category"), "cannot be sorted by category")
