"""`stacks -i` merges the output of several hosts, as the tools that collect it deliver it."""

import json
import os

import pytest
from harness import assert_refused, run
from hung_jobs import findings, thread, with_late_rank

from tracer.cli.saved_stacks import read_saved
from tracer.model.threads import JobState, Wait
from tracer.reports.commands.stacks import StacksReport


@pytest.fixture
def hosts():
    """Returns the lines that each of two hosts printed."""
    processes = with_late_rank(4, 3, thread(103, Wait.IO, 40)).processes
    return [
        json.dumps(StacksReport(JobState(each)).json(), indent=1).split("\n") for each in (processes[:2], processes[2:])
    ]


def interleaved(hosts, label):
    lines = [(at, label.format(number) + line) for number, own in enumerate(hosts) for at, line in enumerate(own)]
    return "\n".join(line for _, line in sorted(lines))


DELIVERIES = {
    "one after another": lambda hosts: "\n".join(hosts[0] + hosts[1]),
    "srun --label": lambda hosts: interleaved(hosts, " {}: "),
    "pdsh": lambda hosts: "pdsh@login: node9: ssh exited with exit code 255\n" + interleaved(hosts, "gpu-{}.lab: "),
    "kubectl exec -t": lambda hosts: "\r\n".join(['Defaulted container "a" out of: a, b', *hosts[0], *hosts[1], ""]),
    "jq -c": lambda hosts: "\ufeff" + "\n".join(json.dumps(json.loads("".join(each))) for each in hosts),
    "twice": lambda hosts: "\n".join(hosts[0] + hosts[1] + hosts[0]),
}


@pytest.mark.parametrize("how", DELIVERIES)
def test_saved_stacks_give_the_same_diagnosis_however_they_were_collected(hosts, tmp_path, how):
    (path := tmp_path / "stacks").write_text(DELIVERIES[how](hosts), newline="")
    assert findings(read_saved([str(path)])) == findings(with_late_rank(4, 3, thread(103, Wait.IO, 40)))


def test_what_cannot_be_merged_is_refused_with_the_cause(hosts, tmp_path):
    assert_refused(run("stacks", "-i", "-", input=interleaved(hosts, "")), "mixed up", "--label")
    assert_refused(run("stacks", "-i", "-", input="\n".join(hosts[0][:30])), "cut short")
    assert_refused(run("stacks", "-i", "-", input="# 1 process and 2 threads\n"), "no output of `stacks --json`")
    assert_refused(run("stacks", "-i", tmp_path / "missing"), "No such file")
    assert_refused(run("stacks", "-p", os.getpid(), "-i", "-"), "give either", status=2)


def test_names_in_saved_stacks_reach_the_terminal_as_text(hosts):
    printed = run("stacks", "-i", "-", input="\n".join(hosts[0] + hosts[1]).replace("train", "\\u001b[2J\\n")).stdout
    assert "\x1b" not in printed and "\\x1b[2J\\n" in printed
