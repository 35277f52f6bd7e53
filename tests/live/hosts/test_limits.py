"""Limits on descriptors and memory, and Ctrl-C at the wrong moment, give a message or a result and no traceback."""

import signal
import sys

import pytest
from harness import COMMAND, Started, assert_refused, names, run


def limited(limit):
    return ["bash", "-c", f'ulimit {limit} && exec "$@"', "-", *COMMAND]


@pytest.mark.parametrize("limit", ["-n 8", "-n 16", "-n 64", "-n 104", "-v 120000", "-v 200000", "-v 300000"])
def test_under_a_limit_a_command_works_or_names_the_limit(live, bare, tmp_path, limit):
    target = bare()
    target.ask("make_older_tensor")
    target.tell("leak 60")
    for arguments, answer in ((["record", "-d", 0.5], "wrote"), (["census"], "4.0 KiB"), (["why"], "4.0 KiB")):
        result = run(arguments[0], "-p", target.pid, *arguments[1:], command=limited(limit), cwd=tmp_path)
        assert "Traceback" not in result.stderr
        if result.returncode:
            assert_refused(result, f"ulimit {limit[:2]}")
        else:
            assert answer in result.stdout + result.stderr


def test_processes_beyond_the_limit_on_open_files_are_left_out_with_a_warning(live, bare):
    target = bare()
    for _ in range(20):
        target.ask("spawn")
    recording = live.record(target, command=limited("-n 200"))
    target.ask("hold 1 701")
    trace = recording.stop()
    assert "some processes are left out, as 200 open files are not enough" in trace.text("stat")
    assert "allocate" in names(trace.of_size(701)[0])
    assert 1 < len(trace.json("stat")["processes"]) < 21


def test_why_needs_little_address_space(live):
    target = live.start("family.py", 5)
    assert "__main__.weights: 5.0 MiB" in run("why", "-p", target.pid, command=limited("-v 600000")).stdout


@pytest.mark.parametrize("module", ["click", "numpy", "capstone", "tracer.capture.recorder"])
def test_ctrl_c_during_an_import_is_quiet(live, bare, tmp_path, module):
    """The installed script runs under a hook that pauses it in the middle of an import."""
    hook = (
        f"lambda event, words: event == 'import' and words[0] == '{module}' and (print('READY', flush=True), input())"
    )
    code = f"import runpy, sys; sys.addaudithook({hook}); runpy.run_path({COMMAND[0]!r}, run_name='__main__')"
    command = live.ready(live.keep(Started([sys.executable, "-c", code, "record", "-p", bare().pid], cwd=tmp_path)))
    command.popen.send_signal(signal.SIGINT)
    assert (command.wait(), command.err.rest()) == (-signal.SIGINT, "")
    assert not list(tmp_path.iterdir())
