"""`record` can be limited to some ops, or to a number of steps."""

import sys
import time
from collections import Counter

import pytest
from harness import Started, assert_refused, run


def test_only_the_ops_that_match_are_timed_and_allocations_keep_all_of_theirs(live):
    target = live.start("steps.py", "mlp")
    plain, _ = live.trace(target, "run 2")
    trace, _ = live.trace(target, "run 2", "--ops-matching", "mm$|relu")
    wanted = [name for name in target.ask("profile 2")["ops"] if name in ("aten::mm", "aten::addmm", "aten::relu")]
    assert Counter(op["name"] for op in trace.events("op")) == Counter(wanted)
    assert [row["ops"] for row in trace.allocations()] == [row["ops"] for row in plain.allocations()]
    assert "only ops that match mm$|relu were timed" in trace.text("report")


def test_a_pattern_finds_a_custom_op_and_says_that_it_finds_no_other(live):
    trace, _ = live.trace(live.start("steps.py", "boxed"), "run 3", "--ops-matching", "tests::")
    assert [op["name"] for op in trace.events("op")] == ["tests::double"] * 3
    assert any("none of PyTorch's own ops matches tests::" in each for each in trace.json("stat")["warnings"])


def test_a_job_that_works_on_another_device_is_not_called_idle(live):
    trace, _ = live.trace(live.start("steps.py", "mlp"), "run 2", "--device", "cuda")
    _, _, result, *_ = trace.text("report").splitlines()
    assert result == "Nothing was allocated on cuda. To see the other devices, record without --device."


# Each step has three backward passes inside its own, and waits to be told to begin.
LOOP = """
import torch
from torch.utils.checkpoint import checkpoint
layer = torch.nn.Linear(8, 8)
print("READY", flush=True)
while input():
    batch = torch.ones(4, 8, requires_grad=True)
    for _ in range(3):
        batch = checkpoint(layer, batch, use_reentrant=True)
    batch.sum().backward()
    print("ANSWER 0", flush=True)
"""


@pytest.mark.parametrize(("options", "rounds", "key", "steps"), [([], 7, "loops", 6), (["--wall"], 6, "wall", 5)])
def test_a_recording_ends_by_itself_with_the_whole_steps_that_were_asked_for(live, options, rounds, key, steps):
    target = live.ready(live.keep(Started([sys.executable, "-c", LOOP])))
    target.ask()
    recording = live.record(target, "--steps", 5, *options)
    for _ in range(rounds):
        time.sleep(0.1)
        target.ask()
    (process,) = recording.finish().json("steps")[key]
    assert len(process["steps"]) == steps
    assert all(step["end_ns"] - step["start_ns"] > 50e6 for step in process["steps"]), "each has the pause"


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (["--ops-matching", "*mm"], "regular expression"),
        (["--ops-matching", "mm", "--tensors"], "--ops-matching"),
        (["--device", "cuda:0"], "cuda"),
        (["--device", "cuda", "--heap"], "--heap"),
        (["--steps", 3, "--budget", "1%"], "--steps"),
    ],
)
def test_limits_that_make_no_sense_are_refused(options, words):
    assert_refused(run("record", *options, "--", "true"), words, status=2)
