"""A command that is given no PID lists the jobs. It runs in a PID namespace, which has only our own processes."""

import re
import shlex
import sys

import pytest
from harness import COMMAND, TARGETS, assert_refused, run

ALONE = ["unshare", "--pid", "--fork", "--mount-proc", "--kill-child"]


@pytest.mark.parametrize("name", ["explain", "record", "top", "stacks", "why", "census", "tls"])
def test_each_command_that_takes_a_pid_says_if_there_is_no_job(live, name):
    result = run(name, command=[*ALONE, *COMMAND])
    assert result.stdout == "No PyTorch job was found.\n\n"
    assert_refused(result, "-p", status=2)


def test_a_job_has_one_row_however_many_processes_it_has(live, c10_shim, open_folder):
    job = f"sleep 100 | {shlex.join([sys.executable, str(TARGETS / 'bare.py'), str(c10_shim)])} >> ready"
    script = f"""
        touch ready
        {job} & bash -c '{job.replace("| ", "| RANK=0 ")} & {job.replace("| ", "| RANK=1 ")} & wait' &
        {job} &
        until [ "$(grep -c READY ready)" = 4 ]; do sleep 0.1; done
        {COMMAND[0]} explain"""
    output = run("-c", script, command=[*ALONE, "bash"], cwd=open_folder).stdout
    rows = [re.split(r"\s{2,}", line.strip()) for line in output.splitlines()[1:] if line]
    assert sorted((row[1], row[4], row[6].split()[0]) for row in rows) == [
        ("1", "-", sys.executable),
        ("1", "-", sys.executable),
        ("2", "0-1", "bash"),
    ]
