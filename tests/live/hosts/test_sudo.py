"""The real sudo, with its usual settings, in a mount namespace that leaves this machine's sudoers alone."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from conftest import need_program
from harness import AS_NOBODY, COMMAND, TESTS, Reports, run

SHOW = "import json, os; print(json.dumps([os.getuid(), dict(os.environ)]))"


@pytest.fixture
def shell(live, tmp_path, open_folder):
    """Runs a line of bash as a user who may use sudo, and has the command and a program of their own on PATH."""
    need_program("sudo")
    (sudoers := tmp_path / "sudoers").write_text(
        'Defaults env_reset, !fqdn, secure_path="/usr/sbin:/usr/bin"\nnobody ALL=(ALL:ALL) NOPASSWD: ALL\n'
    )
    sudoers.chmod(0o440)
    (own := open_folder / "own-python").write_text(f'#!/bin/sh\nexec {sys.executable} "$@"\n')
    own.chmod(0o755)
    environment = {"PATH": f"{open_folder}:{Path(COMMAND[0]).parent}:{os.environ['PATH']}", "HOME": str(open_folder)}
    setup = ["unshare", "--mount", "sh", "-c", f'mount --bind {sudoers} /etc/sudoers && exec "$@"', "-", *AS_NOBODY]
    return lambda line, **more: run(line, command=[*setup, "bash", "-c"], env=environment | more, cwd=open_folder)


def test_the_line_that_is_printed_works_as_it_is(shell, bare, open_folder):
    target = bare()
    target.tell("leak 60")
    refused = shell(f"tensorsnoop record -p {target.pid} -d 1.5 -o 'a trace'", TENSORSNOOP_UPROBES="perf-event")
    line = refused.stderr.partition("Run: ")[2]
    assert line.startswith("sudo env TENSORSNOOP_UPROBES=perf-event /")
    recorded = shell(line)
    assert recorded.returncode == 0, recorded.stderr
    assert "# LEAK" in shell(recorded.stderr.partition("Next: ")[2]).stdout


def test_a_command_gets_its_callers_environment(shell):
    given = {"CUDA_VISIBLE_DEVICES": "3", "LD_LIBRARY_PATH": "/opt/cuda/lib", "TMPDIR": "/tmp", "ODD": "a=b\nc \udcff"}
    line = f"own-python -c '{SHOW}'"
    user, expected = json.loads(shell(line, **given).stdout)
    for sudo in ("sudo", "sudo EXTRA=1", "sudo env EXTRA=1", "sudo timeout 100", "sudo timeout 100 env EXTRA=1"):
        recorded = shell(f'{sudo} "$(command -v tensorsnoop)" record -- {line}', **given)
        found_user, found = json.loads(recorded.stdout)
        # The shell sets "_" to the program that it runs.
        assert found | {"_": ""} == expected | {"_": ""} | ({"EXTRA": "1"} if "EXTRA" in sudo else {}), sudo
        assert found_user == user == 65534


def test_the_trace_of_a_command_is_its_callers(shell, open_folder):
    code = "import torch; x = torch.ones(1234)"
    recorded = shell(f"sudo \"$(command -v tensorsnoop)\" record -- own-python -c '{code}'")
    assert recorded.returncode == 0, recorded.stderr
    assert (open_folder / "tensorsnoop.data").stat().st_uid == 65534
    assert len(Reports(open_folder / "tensorsnoop.data").of_size(4 * 1234)) == 1


def test_root_leaves_no_folder_of_its_own_in_a_users_installation(live, open_folder):
    for package in ("probes", "symbolizer", "tracer"):
        shutil.copytree(TESTS.parent / package, open_folder / package, ignore=shutil.ignore_patterns("__pycache__"))
    subprocess.run(["chown", "-R", "65534", open_folder], check=True)
    start = [sys.executable, "-c", "from tracer.cli.start import main; main()"]
    assert run("record", "--help", command=start, cwd=open_folder, env={}).returncode == 0
    assert {folder.stat().st_uid for folder in open_folder.rglob("__pycache__")} == {65534}
