"""`-v` shows the failures that a command survives."""

import pytest
from harness import COMMAND, TESTS, run
from jobs import printed

from tracer.cli.main import COMMANDS

TRACE = TESTS / "data/version-1.data"


def in_a_folder_that_is_gone(folder, *arguments):
    folder.mkdir()
    return run(*arguments, command=["sh", "-c", 'rmdir "$PWD" && exec "$@"', "sh", *COMMAND], cwd=folder)


def test_a_survived_failure_is_shown_only_with_the_option(tmp_path):
    quiet = in_a_folder_that_is_gone(tmp_path / "gone", "leaks", "-i", TRACE)
    verbose = in_a_folder_that_is_gone(tmp_path / "gone", "leaks", "-v", "-i", TRACE)
    assert (quiet.returncode, quiet.stderr, quiet.stdout) == (verbose.returncode, "", verbose.stdout)
    assert "log: could not find the working folder" in verbose.stderr


@pytest.mark.parametrize("name", COMMANDS)
def test_every_command_has_the_option(name):
    assert "-v, --verbose" in printed(name, "--help")
