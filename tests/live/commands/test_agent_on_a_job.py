"""The agent with its default rules, in a PID namespace that has only the processes which the test starts."""

import json
import sys
from types import SimpleNamespace

import pytest
from consumers import samples
from harness import CASES, COMMAND, TARGETS, TESTS, Started, eventually, marked_line, output_of

WEIGHTS = 200 << 20


@pytest.fixture
def start_agent(live, tmp_path):
    namespace = ["unshare", "--pid", "--fork", "--mount-proc", "--kill-child"]
    first = live.ready(live.keep(Started([*namespace, sys.executable, TARGETS / "in_namespace.py"])))
    common_changes = [("/var/lib/tensorsnoop", f"{tmp_path}/traces"), (":9877", ":0"), ('"10m"', '"3s"')]

    def start(job, command=COMMAND[0], changes=()):
        settings = (TESTS.parent / "deploy/agent.toml").read_text()
        for old, new in [*common_changes, *changes]:
            assert old in settings
            settings = settings.replace(old, new)
        (tmp_path / "agent.toml").write_text(settings)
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
    # The job's command line has no word that the default rules match.
    (launcher := tmp_path / "launch").write_text(
        f"PYTHONPATH={':'.join(sys.path)} exec -a 'gunicorn: worker' {sys.executable} {job}"
    )
    agent = start_agent(f"bash {launcher}")
    eventually(lambda: samples(agent, "coverage_ratio"))
    # Under the default budget of 1%, the census takes several seconds.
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


def test_the_heap_is_followed_once_a_job_grows_by_more_than_its_tensors(start_agent):
    changes = [("heap = false", "heap = true"), ('"1%"', '"10%"'), ('"3s"', '"24s"')]
    agent = start_agent(f"{sys.executable} {CASES / 'tokenizer_cache.py'} 600", changes=changes)
    assert eventually(lambda: samples(agent, "heap_followed"))[0].value == 0
    assert "its heap is now followed" in agent.first.err.until(f"tensorsnoop: process {agent.job}")
    growing = eventually(lambda: [s for s in samples(agent, "heap_site_growth_bytes_per_second") if s.value])
    worst = max(growing, key=lambda each: each.value).labels
    assert worst["domain"] == "python"
    assert f"tokenizer_cache.py:{marked_line(CASES / 'tokenizer_cache.py')} " in worst["site"]
    assert sum(each.value for each in samples(agent, "live_bytes")) < 4 << 20


def test_steps_are_timed_and_split_and_when_they_stop_the_stacks_are_saved(start_agent, tmp_path):
    (job := tmp_path / "job.py").write_text(
        "import os, threading, time, torch\n"
        "class Slow(torch.utils.data.IterableDataset):\n"
        "    def __iter__(self):\n"
        f"        while not os.path.exists({str(tmp_path / 'stop')!r}):\n"
        "            yield time.sleep(0.1) or torch.ones(8)\n"
        "model, lock = torch.nn.Linear(8, 8), threading.Lock()\n"
        "print('READY', flush=True)\n"
        "for batch in torch.utils.data.DataLoader(Slow()):\n"
        "    model(batch).sum().backward()\n"
        "with lock, lock:  # CULPRIT\n"
        "    pass\n"
    )
    agent = start_agent(f"{sys.executable} {job}", changes=[('"5m"', '"2s"')])
    parts = {each.labels["part"]: each.value for each in eventually(lambda: samples(agent, "step_part_ratio"))}
    assert max(parts, key=parts.get) == "data_wait" and sum(parts.values()) == pytest.approx(1)
    assert 0.1 <= samples(agent, "step_seconds")[0].value < 0.2
    assert samples(agent, "steps_stalled")[0].value == 0
    (tmp_path / "stop").touch()
    path = agent.first.err.until(f"tensorsnoop: the steps of process {agent.job} have stopped").split()[-1]
    assert json.loads(output_of("stacks", "--json", "-i", path))["findings"][0]["line"] == marked_line(job)
    assert eventually(lambda: samples(agent, "steps_stalled")[0].value) == 1
