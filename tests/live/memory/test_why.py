import json
import re

import pytest
from conftest import other_python
from harness import output_of

# By the size of each tensor: how many there are, and what holds them.
HELD = {
    100: (1, "__main__.alone"),
    101: (3, "__main__.listed[*]"),
    102: (1, "__main__.nested['key'][1][0]"),
    103: (500, "__main__.numbered[*]"),
    104: (1, "__main__.in_set[*]"),
    105: (199, "__main__.queued[*]"),
    106: (1, "__main__.plain.value"),
    107: (1, "__main__.with_dict.value"),
    108: (1, "__main__.slotted.slot"),
    109: (1, "__main__.closure.<closure>.captured"),
    110: (1, "__main__.generator.<locals>.suspended"),
    111: (1, "__main__.generator.<locals>._"),
    112: (1, "__main__.cached.<lru_cache>[*]"),
    113: (1, "__main__.error.__traceback__.tb_next.tb_frame.<locals>.in_frame"),
    114: (1, "__main__.Owner.shared"),
    115: (1, "__main__.defaulted.__defaults__[0]"),
    116: (1, "__main__.partial.args[0]"),
    117: (1, "__main__.keyed.keys()[*]"),
    118: (1, "__main__.ordered['name']"),
    119: (1, "__main__.waiting().local"),
    120: (2, "<unreachable cycle> Plain.value"),
    121: (1, "<Tensor held by native code>"),
    122: (1, "__main__.on_gpu"),
    124: (1, "__main__.itself[0]"),
}


def why(pid):
    return json.loads(output_of("why", "-p", pid, "--json"))


@pytest.mark.parametrize("version", ["3.10", "3.11", "3.12", "3.13", "3.14"])
def test_every_kind_of_holder_is_named(live, c10_shim, version):
    answer = why(live.start("holding.py", c10_shim, python=other_python(version)).pid)
    expected = {path: (count, count * size) for size, (count, path) in HELD.items()}
    # One was never wrapped, and one lost its wrapper when it left the queue.
    expected["[no holder found]"] = (2, 123 + 105)
    assert {each["path"]: (each["count"], each["bytes"]) for each in answer["holders"]} == expected
    assert [each["devices"] for each in answer["holders"] if each["bytes"] == 122] == [["cuda:1"]]
    assert not answer["partial"]


def test_what_cpp_holds_for_a_tensor_is_followed(live):
    target = live.start("storages.py")
    target.ask("hold_through_autograd")
    found = {re.sub(r" -> \d+ nodes?", "", each["path"]): each["bytes"] for each in why(target.pid)["holders"]}
    assert found["__main__.leaf.grad"] == 4 * 1001
    assert found["__main__.loss -> grad_fn"] == 4 * (1002 + 1003)
    assert found["__main__.custom -> grad_fn.saved_tensors"] == 4 * 1004
    assert found["__main__.custom -> grad_fn.note"] == 4 * 1005
    assert found["__main__.hooked.<hooks>[*].<closure>.captured"] == 4 * 1006
    assert found["__main__.model[0].weight"] == 4 * 1007
    assert found["__main__.bare_storage"] == 333
    assert "[no holder found]" not in found


def test_very_deep_nesting_gives_a_partial_answer_that_says_so(live, c10_shim):
    target = live.start("holding.py", c10_shim)
    target.ask("nest 500")
    assert "__main__.deep[0][0][0]...: 125 B" in output_of("why", "-p", target.pid, "-n", 100)
    target.ask("nest 100000")
    answer = why(target.pid)
    assert answer["partial"]
    assert "__main__.numbered[*]" in [each["path"] for each in answer["holders"]]
    assert not any("cycle" in each["path"] and each["bytes"] == 125 for each in answer["holders"])


def test_containers_that_move_while_they_are_read_keep_their_tensors(live, c10_shim):
    target = live.start("holding.py", c10_shim)
    target.ask("crowd 200000")
    target.ask("keep_growing")
    for _ in range(3):
        found = {each["path"]: each["count"] for each in why(target.pid)["holders"]}
        assert (found["__main__.growing[*]"], found["__main__.changing[*]"]) == (100, 100)
