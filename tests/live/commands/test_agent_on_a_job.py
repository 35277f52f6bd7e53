"""The agent with its default rules, in a PID namespace that has only the processes which the test starts."""

import sys
from types import SimpleNamespace

import pytest
from consumers import samples
from harness import COMMAND, TARGETS, TESTS, Started, eventually, marked_line

WEIGHTS = 200 << 20


@pytest.fixture
def start_agent(live, tmp_path):
    namespace = ["unshare", "--pid", "--fork", "--mount-proc", "--kill-child"]
    first = live.ready(live.keep(Started([*namespace, sys.executable, TARGETS / "in_namespace.py"])))
    settings = (TESTS.parent / "deploy/agent.toml").read_text()
    for default, own in (("/var/lib/tensorsnoop", f"{tmp_path}/traces"), (":9877", ":0"), ('"10m"', '"3s"')):
        settings = settings.replace(default, own)
    (tmp_path / "agent.toml").write_text(settings)

    def start(job, command=COMMAND[0]):
        pid = first.ask(f"start {job}")
        assert first.ask(f"read {pid}") == "READY\n"
        first.ask(f"start {command} agent -c {tmp_path / 'agent.toml'}")
        return SimpleNamespace(first=first, job=pid, url=first.err.until("tensorsnoop: serving").split("/metrics")[0])

    return start


def test_a_retitled_worker_has_no_live_bytes_until_they_are_whole_and_its_sites_have_its_own_line(
    start_agent, tmp_path
):
    (package := tmp_path / "site-packages/library").mkdir(parents=True)
    (package / "__init__.py").write_text("import torch\ndef encode():\n    return torch.ones(1000)\n")
    (job := tmp_path / "job.py").write_text(
        f"import sys, time; sys.path.append({str(package.parent)!r}); import library, torch\n"
        f"weights, kept = torch.ones({WEIGHTS}, dtype=torch.uint8), []\n"
        "print('READY', flush=True)\n"
        "while not time.sleep(0.05):\n"
        "    kept.append(library.encode())  # CULPRIT\n"
    )
    # Its command line has no word that the rules know.
    (launcher := tmp_path / "launch").write_text(
        f"PYTHONPATH={':'.join(sys.path)} exec -a 'gunicorn: worker' {sys.executable} {job}"
    )
    agent = start_agent(f"bash {launcher}")
    eventually(lambda: samples(agent, "coverage_ratio"))
    # At 1%, its census takes several seconds.
    assert samples(agent, "live_bytes") == samples(agent, "site_live_bytes") == []
    assert eventually(lambda: samples(agent, "live_bytes"))[0].value >= WEIGHTS
    (site,) = {each.labels["site"] for each in samples(agent, "site_live_bytes")} - {"[before the recording]"}
    assert site.endswith(f"__init__.py:3 in encode <- {job}:{marked_line(job)} in <module>")


def test_after_an_unforeseen_error_the_agent_starts_afresh(start_agent, c10_shim, tmp_path):
    (faulty := tmp_path / "faulty.py").write_text(
        "from tracer.analysis.live import Watch\n"
        "from tracer.cli.start import main\n"
        "def fail_once(*_, add=Watch.add):\n"
        "    Watch.add = add\n"
        "    raise KeyError(7)\n"
        "Watch.add = fail_once\n"
        "main()\n"
    )
    agent = start_agent(f"{sys.executable} {TARGETS / 'bare.py'} {c10_shim}", f"{sys.executable} {faulty}")
    assert "KeyError: 7" in agent.first.err.until("tensorsnoop: warning: tracing starts afresh")
    agent.first.ask(f"tell {agent.job} leak 100")
    assert eventually(lambda: samples(agent, "live_bytes"))[0].labels["pid"] == str(agent.job)
    assert samples(agent, "restarts_total")[0].value == 1
