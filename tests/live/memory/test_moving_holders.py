"""Holders of values that keep being replaced, and of garbage. For garbage, the target's gc.collect() is the oracle."""

import contextlib
import json

import pytest
from harness import TARGETS, marked_line, output_of

from tracer.store.reader import Trace
from tracer.target.holders import find_holders
from tracer.target.process.live import LiveProcess

REPLACING = TARGETS / "replacing.py"
# By path, the number of elements of each storage.
REPLACED = {
    "__main__.plain.value": [1001],
    "__main__.slotted.value": [1002],
    "__main__.table['value']": [1003],
    "__main__.listed[1]": [1004],
    "__main__.alone": [1005],
    "__main__.work().local": [1006],
    "__main__.pair[*]": [1007, 1008],
    "__main__.rebuilt.value['inner']": [1009],
    "__main__.advance.<closure>.count": [1010],
    "__main__.latest[*]": [1011],
    "__main__.first_twin": [1012],
    "__main__.second_twin": [1012],
}
EXPECTED = {path: (len(sizes), 4 * sum(sizes)) for path, sizes in REPLACED.items()}


def why(pid):
    return json.loads(output_of("why", "-p", pid, "--json"))["holders"]


def lasting(holders):
    """Leaves out a step's temporaries, which may be seen in the frame that has them."""
    return [each for each in holders if not each["path"].startswith("__main__.following().")]


@pytest.mark.parametrize("pause", [0.1, 0.002])
def test_a_value_that_is_replaced_at_each_step_has_its_holder_once(live, pause):
    holders = lasting(why(live.start("replacing.py", pause).pid))
    assert {each["path"]: (each["count"], each["bytes"]) for each in holders if each["kind"] == "path"} == EXPECTED
    assert [(each["kind"], each["bytes"]) for each in holders if each["kind"] != "path"] == [
        ("native", 4 * (1013 + 1014))
    ]


def test_the_items_of_a_list_that_is_replaced_at_each_step_keep_their_holder(live):
    target = live.start("replacing.py", 0.002)
    target.ask("keep_copying")
    assert [each["count"] for each in why(target.pid) if each["path"] == "__main__.history[*]"] == [300]


def test_a_replaced_value_is_tied_to_its_own_line_and_not_to_the_next_block_at_its_address(live):
    trace = live.record(live.start("replacing.py", 0.002), "-d", 0.5, "--holders").finish()
    with Trace(str(trace.path)) as opened:
        known = opened.definitions
    lines = {}
    for holding in known.holdings:
        frames = (known.frames[number] for number in known.stacks[holding.stack].frames)
        lines.setdefault(holding.path, set()).add(next(each.line for each in frames if each.file == str(REPLACING)))
    assert {path: lines.get(path) for path in REPLACED} == {
        path: {marked_line(REPLACING, "# RESULT")} for path in REPLACED
    }


def test_garbage_is_what_the_collector_frees_and_nothing_else(live):
    target = live.start("cycles.py", "compile")
    with contextlib.closing(LiveProcess(target.pid)) as process:
        found = find_holders(process)
    holders = {storage.bytes: holder for holder in found.holders for storage in holder.storages}
    cases = target.ask("collect")
    assert {name: holders[size].kind for name, (size, _) in cases.items()} == {
        name: "cycle" if is_freed else "native" for name, (_, is_freed) in cases.items()
    }
    assert cases["compiled"][1]
    assert not cases["storage_also_in_cpp"][1]
    assert holders[cases["gradient"][0]].path == "<unreachable cycle> Ring.value.grad"
    assert not found.warnings


def test_a_tensor_that_takes_a_freed_gradients_address_is_not_that_gradient(live, tmp_path):
    (job := tmp_path / "job.py").write_text(
        "import time, torch\n"
        "torch.set_num_threads(1)\n"
        "model, kept = torch.nn.Sequential(*(torch.nn.Linear(32, 32, bias=False) for _ in range(20))), []\n"
        "while True:\n"
        "    model(torch.ones(4, 32)).sum().backward(); time.sleep(0.003); model.zero_grad()\n"
        "    kept += [torch.empty(3), torch.empty(3)]\n"
        "    if len(kept) == 20: print('READY', flush=True)\n"
    )
    target = live.start(job)
    for _ in range(3):
        holders = why(target.pid)
        assert "__main__.kept[*]" in [each["path"] for each in holders]
        # A look that comes just after zero_grad may rightly find no gradient.
        gradients = [each for each in holders if each["path"].endswith(".grad")]
        assert [each["bytes"] for each in gradients] == [each["count"] * 32 * 32 * 4 for each in gradients]
