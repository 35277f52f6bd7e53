"""Help, completion, pipes, and what only a terminal gets: a pager, colour and a progress bar."""

import contextlib
import os
import pty
import re
import select
import shlex
import subprocess
import sys
import termios
from pathlib import Path

import click
import pytest
from click.shell_completion import get_completion_class
from harness import COMMAND, TIMEOUT
from jobs import Block, Job, printed

from tracer.cli.main import COMMANDS, tensorsnoop

ESCAPE = "\x1b"
MARKING_PAGER = "sed s/^/paged:/"


@pytest.fixture(scope="module")
def trace(tmp_path_factory):
    job = Job([Block(1 + at / 40, None, 4096, at % 4) for at in range(3000)], options={"warnings": ["beware"]})
    return job.write(tmp_path_factory.mktemp("terminal") / "job.data")


@pytest.fixture(autouse=True)
def as_wide_as_the_terminal(monkeypatch):
    """What is printed for comparison gets this. On the terminal, the command has to find the width for itself."""
    monkeypatch.setenv("COLUMNS", "100")


def after_delay(seconds):
    """The command, with the wait before a progress bar set so that no test depends on speed."""
    setting = f"from tracer.cli import main, progress; progress.DELAY_SECONDS = {seconds}"
    return [sys.executable, "-c", f"{setting}; main.main()"]


def on_terminal(*arguments, delay=1e9, stdout=None, **variables):
    """All that reaches a terminal of 24 rows."""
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
    assert all(line.startswith("import time:") and " rich" not in line for line in result.stderr.splitlines())


@pytest.mark.parametrize(("command", "status"), [("script -i {0}", 0), ("diff {0} -a ..5ms -t 1", 3)])
def test_a_closed_pipe_is_quiet_and_keeps_the_status(trace, command, status):
    reader, writer = os.pipe()
    os.close(reader)
    words = [*COMMAND, *command.format(trace).split()]
    result = subprocess.run(words, stdout=writer, stderr=subprocess.PIPE, timeout=TIMEOUT)
    os.close(writer)
    assert (result.returncode, result.stderr) == (status, b"")


@pytest.mark.parametrize("name", COMMANDS)
def test_help_has_examples_whose_options_exist(name):
    examples = re.findall(rf"^ +(?:sudo )?tensorsnoop {name}\b(.*)", printed(name, "--help"), re.MULTILINE)
    assert examples
    context = click.Context(tensorsnoop)
    command = tensorsnoop.get_command(context, name)
    for example in examples:
        words = shlex.split(example.partition(" | ")[0].removesuffix("\\"))
        command.make_parser(click.Context(command, context, **command.context_settings)).parse_args(words)


@pytest.mark.parametrize("shell", ["bash", "zsh", "fish"])
def test_completion_offers_commands_options_and_files(shell):
    completion = get_completion_class(shell)(tensorsnoop, {}, "tensorsnoop", "_TENSORSNOOP_COMPLETE")

    def offered(line):
        *words, typed = line.split(" ")
        return [item.value if item.type == "plain" else item.type for item in completion.get_completions(words, typed)]

    assert offered("di") == ["diff"]
    assert offered("report --no-p") == ["--no-pager"]
    assert offered("peak --device cu") == ["cuda"]
    assert offered("leaks -i ") == offered("diff a.data ") == ["file"]


def test_bash_completes_as_the_help_says():
    script = """eval "$(_TENSORSNOOP_COMPLETE=bash_source tensorsnoop)"
        COMP_WORDS=(tensorsnoop diff --thr) COMP_CWORD=2
        $(complete -p tensorsnoop | sed 's/.*-F //') && echo "${COMPREPLY[@]}"
    """
    environment = {"PATH": f"{Path(COMMAND[0]).parent}:{os.environ['PATH']}"}
    assert subprocess.check_output(["bash", "-c", script], env=environment, timeout=TIMEOUT) == b"--threshold\n"
