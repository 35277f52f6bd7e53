"""The examples in each command's help, and completion in shells."""

import os
import re
import shlex
import subprocess
from pathlib import Path

import click
import pytest
from click.shell_completion import get_completion_class
from harness import COMMAND, TIMEOUT
from jobs import printed

from tracer.cli.main import COMMANDS, tensorsnoop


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
