"""What a release promised still holds. Anything may be added; nothing may go, or change its type."""

import pytest

from released import answers, surface


@pytest.mark.parametrize("name", ["commands", "metric_labels", "python", "sql", "trace_format"])
def test_an_interface_has_all_that_was_released(name):
    assert sorted(surface.released(name) - set(getattr(surface, name)())) == []


def test_the_made_up_agent_has_a_series_of_every_metric_so_that_its_labels_can_be_pinned():
    assert [family.name for family in surface.metric_families() if not family.samples] == []


def test_the_commands_that_read_a_process_have_the_released_json_keys(live):
    target = live.start("steps.py", "mlp")
    assert sorted(surface.released("live_json") - set(surface.live_json(target))) == []


def differences(then, now, path=""):
    """Yields a line for each value that has changed or gone. A new key is no difference."""
    if isinstance(then, dict) and isinstance(now, dict):
        for key, value in then.items():
            yield from differences(value, now.get(key, "[missing]"), f"{path}/{key}")
    elif isinstance(then, list) and isinstance(now, list) and len(then) == len(now):
        for at, pair in enumerate(zip(then, now, strict=True)):
            yield from differences(*pair, f"{path}/{at}")
    else:
        # The last bits of a sum of fractions depend on the processor's vector instructions.
        expected = pytest.approx(then, rel=1e-9) if type(then) is float else then
        if type(now) is not type(then) or now != expected:
            yield f"{path}: was {then!r:.200}, is {now!r:.200}"


def test_a_lost_key_a_new_type_and_a_new_value_are_differences_and_a_new_key_is_not():
    then = {"kept": [1], "lost": None, "typed": 1, "valued": [{"a": 1}]}
    now = {"kept": [1], "new": 0, "typed": 1.0, "valued": [{"a": 2}]}
    assert [line.partition(":")[0] for line in differences(then, now)] == ["/lost", "/typed", "/valued/0/a"]


@pytest.mark.parametrize("name", answers.inputs())
def test_a_released_trace_gives_the_answers_that_it_gave(name):
    assert list(differences(answers.saved(name), answers.answers(answers.inputs()[name])))[:10] == []
