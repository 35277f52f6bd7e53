"""A terminal gets a pager, colour and a progress bar. A pipe or a file gets none of them."""

import contextlib
import os
import pty
import re
import select
import subprocess
import sys
import termios

import click
import pytest
from harness import COMMAND, TIMEOUT
from jobs import Block, Job, printed

ESCAPE = "\x1b"
MARKING_PAGER = "sed s/^/paged:/"


@pytest.fixture(scope="module")
def trace(tmp_path_factory):
    job = Job([Block(1 + at / 40, None, 4096, at % 4) for at in range(3000)], options={"warnings": ["beware"]})
    return job.write(tmp_path_factory.mktemp("terminal") / "job.data")


@pytest.fixture(autouse=True)
def as_wide_as_the_terminal(monkeypatch):
    """Sets the width of the expected output. The command on the terminal has no COLUMNS, and must find it itself."""
    monkeypatch.setenv("COLUMNS", "100")


def after_delay(seconds):
    """Returns the command, with the wait before a progress bar set so that no test depends on speed."""
    setting = f"from tracer.cli import main, progress; progress.DELAY_SECONDS = {seconds}"
    return [sys.executable, "-c", f"{setting}; main.main()"]


def on_terminal(*arguments, delay=1e9, stdout=None, **variables):
    """Runs a command on a terminal of 24 rows and 100 columns, and returns all that reaches the terminal."""
    ours, theirs = pty.openpty()
    termios.tcsetwinsize(theirs, (24, 100))
    environment = {"PATH": os.environ["PATH"], "TERM": "xterm", "PAGER": MARKING_PAGER, **variables}
    streams = {"stdin": theirs, "stdout": stdout or theirs, "stderr": theirs}
    with subprocess.Popen([*after_delay(delay), *arguments], env=environment, **streams) as process:
        os.close(theirs)
        seen = b""
        # Reading fails once the other side has closed.
        with contextlib.suppress(OSError):
            while select.select([ours], [], [], TIMEOUT)[0]:
                seen += os.read(ours, 1 << 16)
            process.kill()
    os.close(ours)
    assert process.returncode == 0, seen
    return seen.decode().replace("\r\n", "\n")


def test_what_does_not_fit_is_paged(trace):
    expected = "".join(f"paged:{line}\n" for line in printed("script", "-i", trace).splitlines())
    assert on_terminal("script", "-i", trace) == expected


def test_what_fits_is_not_paged_and_only_its_headings_have_colour(trace):
    shown = on_terminal("peak", "-i", trace)
    assert click.unstyle(shown) == printed("peak", "-i", trace)
    assert click.style("# warning: beware", fg="yellow") in shown
    assert all((ESCAPE in line) == click.unstyle(line).startswith("#") for line in shown.splitlines())


@pytest.mark.parametrize(
    ("arguments", "variables"),
    [
        (["script", "--no-pager"], {"NO_COLOR": "1"}),
        (["--no-pager", "script"], {"TERM": "dumb"}),
        (["script"], {"PAGER": "", "NO_COLOR": "1"}),
        (["script"], {"PAGER": "no-such-pager", "NO_COLOR": "1"}),
    ],
)
def test_the_pager_and_colour_can_be_turned_off(trace, arguments, variables):
    assert on_terminal(*arguments, "-i", trace, **variables) == printed("script", "-i", trace)


def test_a_pager_may_quit_early(trace):
    assert on_terminal("script", "-i", trace, PAGER="head -n 1").count("\n") == 1


def test_the_bar_is_erased_before_the_report(trace):
    bar, _, report = on_terminal("peak", "-i", trace, delay=0, NO_COLOR="1").rpartition(f"{ESCAPE}[2K")
    assert re.search(r"opening .*%", bar)
    assert not re.search(r"\[[0-9;]*3[0-9][0-9;]*m", bar)
    assert report == printed("peak", "-i", trace)


def test_a_file_gets_neither_bar_nor_colour_nor_pager(trace, tmp_path):
    with open(tmp_path / "out", "w") as file:
        assert "%" in on_terminal("script", "-i", trace, delay=0, stdout=file)
    assert (tmp_path / "out").read_text() == printed("script", "-i", trace)


def test_pipes_get_no_bar_and_do_not_pay_for_rich(trace):
    words = [*after_delay(0), "peak", "-i", trace]
    result = subprocess.run(words, capture_output=True, text=True, env=os.environ | {"PYTHONPROFILEIMPORTTIME": "1"})
    assert result.stdout == printed("peak", "-i", trace)
    assert "import time:" in result.stderr
    assert all(line.startswith("import time:") and " rich" not in line for line in result.stderr.splitlines())


@pytest.mark.parametrize(("command", "status"), [("script -i {0}", 0), ("diff {0} -a ..5ms -t 1", 3)])
def test_a_closed_pipe_is_quiet_and_keeps_the_status(trace, command, status):
    reader, writer = os.pipe()
    os.close(reader)
    words = [*COMMAND, *command.format(trace).split()]
    result = subprocess.run(words, stdout=writer, stderr=subprocess.PIPE, timeout=TIMEOUT)
    os.close(writer)
    assert (result.returncode, result.stderr) == (status, b"")
