"""The step, the phase and the advice that `peak` gives for recorded jobs."""

import pytest
from harness import TESTS
from made_up import command, report

RELEASED, CORPUS = TESTS / "released/traces", TESTS / "corpus/traces"


@pytest.mark.parametrize("name", ["trainer_with_a_hook", "plain_training", "tiny_steps_at_full_speed"])
@pytest.mark.parametrize("until", ["5", "-1"])
def test_a_peak_is_in_the_step_that_steps_gives_that_number(name, until):
    trace = CORPUS / f"contended/{name}.data"
    peak, (loop,) = report("peak", trace, "--until", until), report("steps", trace, "--until", until)["loops"]
    around = [n for n, step in enumerate(loop["steps"], 1) if step["start_ns"] <= peak["time_ns"] < step["end_ns"]]
    assert [peak["step"]] == (around or [None])


def test_a_peak_has_its_phase_and_the_advice_for_its_largest_part():
    trace = RELEASED / "tensors.data"
    peak, output = report("peak", trace), command("peak", "-i", trace)
    assert peak["phase"] == "backward" and "in the backward pass of" in output
    assert "from before the recording" in peak["advice"] and "why -p 22523" in output
    assert report("peak", RELEASED / "budget.data")["advice"] is None
