import re

import pytest
from harness import TESTS, assert_refused, run

from tracer.agent.settings import Rule, Settings
from tracer.cli.agent_file import read_settings
from tracer.failures import Failure

DEPLOY = TESTS.parent / "deploy"
DEFAULT_RULES = (Rule(command=re.compile("python|torchrun|ray::")), Rule(executable=re.compile("python|tritonserver")))
TARGET = '[[targets]]\ncommand = "python"\n'


def settings_of(tmp_path, content):
    (tmp_path / "agent.toml").write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_settings(str(tmp_path / "agent.toml"))


def test_the_example_has_the_defaults_however_it_is_saved(tmp_path):
    text = (DEPLOY / "agent.toml").read_text()
    for content in (text, text.replace("\n", "\r\n").encode("utf-8-sig")):
        assert settings_of(tmp_path, content) == Settings(DEFAULT_RULES)


def test_the_daemonsets_settings_are_sound(tmp_path):
    text = (DEPLOY / "daemonset.yaml").read_text().partition("agent.toml: |")[2].partition("---")[0]
    assert settings_of(tmp_path, text) == Settings(DEFAULT_RULES, listen=("0.0.0.0", 9877))


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ('# budget\nbudgte = "1%"\n' + TARGET, "line 2: budgte: there is no such key; did you mean budget"),
        ("\nbudget = 1\n" + TARGET, "line 2: budget: '1' is not a percentage"),
        ("budget = 1%\n" + TARGET, "line 1: expected newline or end of document after a statement in `budget = 1%`"),
        (TARGET + 'budget = "1%"\n', "line 3: targets.budget: it belongs at the top"),
        (TARGET + '[[targets]]\nuser = 0\ncommand = "("\n', "line 5: targets.command: it is not a regular expression"),
        (TARGET + "[[targets]]\n", "line 3: targets: it needs a cgroup"),
        ('[[targets]]\nuser = "no such user"\n', "line 2: targets.user: there is no user"),
        (TARGET + '[traces]\nmax_size = "lots"\n', "line 4: traces.max_size: 'lots' is not a size"),
        ('metrics.listen = "localhost:99999"\n' + TARGET, "line 1: metrics.listen:"),
        ('native = "yes"\n' + TARGET, "line 1: native: it must be true or false"),
        ("traces = 3\n" + TARGET, "line 1: traces: it must be a table"),
        ("targets = [3]\n", "line 1: targets: it must be a table"),
        ('budget = "1%"\n', "has no [[targets]]"),
        (TARGET.encode("utf-16"), "line 1: it is not UTF-8"),
        (b"\n# caf\xe9\n", "line 2: it is not UTF-8"),
    ],
)
def test_a_mistake_is_named_by_its_key_and_line(tmp_path, content, words):
    with pytest.raises(Failure, match=re.escape(words)):
        settings_of(tmp_path, content)


def test_a_missing_file_gets_one_message(tmp_path):
    assert_refused(run("agent", "-c", tmp_path / "none.toml"), "cannot read")
