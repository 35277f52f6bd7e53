"""The agent runs in a PID namespace with its targets, so that it can find no other process."""

import contextlib
import json
import re
import resource
import shutil
import socket
import subprocess
import sys
import time
import urllib.parse
from pathlib import Path
from types import SimpleNamespace

import pytest
from conftest import need_program
from consumers import fetch, pprof_top, samples
from harness import COMMAND, TARGETS, TESTS, TIMEOUT, Reports, Started, eventually, free_port, marked_line
from released import surface

DEPLOY = TESTS.parent / "deploy"
LEAK = f"bare.py:{marked_line(TARGETS / 'bare.py', '# LEAK')} in leak"
MAX_SIZE = 256 << 10


@pytest.fixture(scope="module")
def agent(module_live, c10_shim):
    folder = module_live.folder
    (folder / "agent.toml").write_text(
        f"""budget = "20%"
        scan_every = "200ms"
        [[targets]]
        command = "bare.py .* wanted"
        user = "root"
        cgroup = "/"
        [[targets]]
        user = 12345
        [traces]
        folder = "{folder}/traces"
        max_size = {MAX_SIZE}
        rotate_every = "2s"
        [metrics]
        listen = 0
        top_sites = 2
        growth_over = "12s"
        """
    )
    namespace = ["unshare", "--pid", "--fork", "--mount-proc", "--kill-child"]
    first = module_live.ready(module_live.keep(Started([*namespace, sys.executable, TARGETS / "in_namespace.py"])))

    def start_target(word):
        pid = first.ask(f"start {sys.executable} {TARGETS / 'bare.py'} {c10_shim} {word}")
        assert first.ask(f"read {pid}") == "READY\n"
        return pid

    earlier, bystander = start_target("wanted"), start_target("other")
    pid = first.ask(f"start prlimit --nofile=1024 {COMMAND[0]} agent -c {folder / 'agent.toml'}")
    url = first.err.until("tensorsnoop: serving").partition("/metrics")[0]
    first.err.until(f"tensorsnoop: following process {earlier}")
    first.ask(f"tell {earlier} leak 100")
    first.ask(f"tell {bystander} leak 100")
    return SimpleNamespace(first=first, pid=pid, url=url, leaker=earlier, start=start_target, traces=folder / "traces")


def test_prometheus_scrapes_the_growth_of_the_leaking_line(agent, module_live):
    need_program("prometheus")
    assert agent.url.startswith("http://127.0.0.1:")
    folder, address = module_live.folder, f"127.0.0.1:{free_port()}"
    scrape = {"job_name": "agent", "static_configs": [{"targets": [agent.url.removeprefix("http://")]}]}
    settings = {
        "global": {"scrape_interval": "1s", "evaluation_interval": "1s"},
        "rule_files": [str(DEPLOY / "alerts.yaml")],
        "scrape_configs": [scrape],
    }
    (folder / "prometheus.yml").write_text(json.dumps(settings))
    flags = [
        f"--config.file={folder}/prometheus.yml",
        f"--storage.tsdb.path={folder}/data",
        f"--web.listen-address={address}",
    ]
    prometheus = module_live.keep(Started(["prometheus", *flags]))

    def query(expression):
        answer = fetch(f"http://{address}/api/v1/query?query={urllib.parse.quote(expression)}")
        return json.loads(answer)["data"]["result"] if answer else []

    (alert,) = eventually(lambda: query('ALERTS{alertname="TensorLeak"}'))
    assert (alert["metric"]["pid"], alert["metric"]["role"]) == (str(agent.leaker), "main")
    assert alert["metric"]["site"].endswith(LEAK)
    (growth,) = query("tensorsnoop_site_growth_bytes_per_second > 0")
    assert 1e6 < float(growth["value"][1]) < 11e6
    (answer,) = query('tensorsnoop_leak_answer{answer="leak"} == 1')
    assert answer["metric"]["pid"] == str(agent.leaker)
    assert float(query("tensorsnoop_overhead_ratio")[0]["value"][1]) < 0.2
    assert len(query("tensorsnoop_live_bytes")) == len(query("process_cpu_seconds_total")) == 1
    prometheus.kill()


def test_promtool_accepts_the_rules_and_the_metrics(agent):
    need_program("promtool")
    subprocess.run(["promtool", "check", "rules", DEPLOY / "alerts.yaml"], check=True)
    eventually(lambda: samples(agent, "live_bytes"))
    subprocess.run(["promtool", "check", "metrics"], input=fetch(f"{agent.url}/metrics"), check=True)


def test_the_metrics_have_the_released_names_types_and_labels(agent):
    eventually(lambda: samples(agent, "site_live_bytes"))
    found = set(surface.metrics(fetch(f"{agent.url}/metrics").decode()))
    assert sorted(surface.released("metrics") - found) == []


def test_pprof_reads_the_heap_endpoint(agent, tmp_path):
    eventually(lambda: samples(agent, "live_bytes"))
    (tmp_path / "heap").write_bytes(fetch(f"{agent.url}/debug/pprof/heap"))
    total, functions = pprof_top(tmp_path / "heap", "inuse_space")
    assert functions["leak"] == (0, total)
    assert total and total % 100_000 == 0


def test_processes_come_and_go_and_their_labels_stay_few(agent):
    later = agent.start("wanted")
    agent.first.err.until(f"tensorsnoop: following process {later}")
    eventually(lambda: samples(agent, "processes")[0].value == 2)
    for request in ("hold 1 1000", "allocate 2000", "make_older_tensor", "fill_memory 1"):
        agent.first.ask(f"tell {later} {request}")
        agent.first.ask(f"read {later}")

    def sizes_once_all_are_in():
        sizes = [each.value for each in samples(agent, "site_live_bytes") if each.labels["pid"] == str(later)]
        return sizes if sum(sizes) > 1 << 20 else None

    assert eventually(sizes_once_all_are_in) == [1 << 20, 4096, 3000]
    agent.first.ask(f"end {later} 9")
    eventually(lambda: str(later) not in {sample.labels["pid"] for sample in samples(agent, "live_bytes")})
    assert {each.labels["ending"]: each.value for each in samples(agent, "process_ends_total")}["signal"] == 1


def test_a_thousand_slow_clients_keep_neither_a_scraper_nor_a_new_process_out(agent):
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    with contextlib.ExitStack() as clients:
        for _ in range(1200):
            client = socket.create_connection(("127.0.0.1", urllib.parse.urlsplit(agent.url).port), TIMEOUT)
            clients.enter_context(client).sendall(b"GET /metr")
        assert samples(agent, "processes")
        assert len(agent.first.ask(f"output ls /proc/{agent.pid}/task").split()) < 64
        later = agent.start("wanted")
        eventually(lambda: str(later) in {each.labels["pid"] for each in samples(agent, "coverage_ratio")})
    agent.first.ask(f"end {later} 9")
    for name in ("restarts_total", "trace_failures_total"):
        assert [each.value for each in samples(agent, name)] == [0], name


def test_a_process_that_cannot_be_probed_costs_only_itself(agent, tmp_path):
    """The process's libc10.so is a copy of libm, which has none of the allocator's functions."""
    shutil.copy(next(Path("/usr/lib").glob("*/libm.so.6")), tmp_path / "libc10.so")
    (tmp_path / "bare.py").write_text(f"import ctypes; ctypes.CDLL('{tmp_path}/libc10.so'); input()")
    odd = agent.first.ask(f"start {sys.executable} {tmp_path / 'bare.py'} is wanted")
    warning = agent.first.err.until(f"tensorsnoop: warning: cannot probe {tmp_path}/libc10.so in process {odd}")
    assert "It takes PyTorch 2.1 or later" in warning
    agent.first.ask(f"end {odd} 9")
    assert str(agent.leaker) in {each.labels["pid"] for each in samples(agent, "live_bytes")}
    assert samples(agent, "restarts_total")[0].value == 0


def test_check_lists_the_processes_that_match(agent, tmp_path):
    (tmp_path / "agent.toml").write_text('[[targets]]\nexecutable = "python"\ncommand = "wanted|in_namespace"')
    text = agent.first.ask(f"output {COMMAND[0]} agent -c {tmp_path / 'agent.toml'} --check")
    assert "has a command line that matches wanted|in_namespace and runs a program that matches python" in text
    rows = re.findall(r"^ *(\d+) +root +(yes|not until)", text, re.MULTILINE)
    assert rows == [("1", "not until"), (str(agent.leaker), "yes")]


def test_rotated_traces_stand_alone_and_stay_under_the_cap(agent):
    """This test stops the module's agent, so it must come last."""
    (agent.traces / "notes.txt").write_bytes(b"x" * MAX_SIZE)
    oldest = min(agent.traces.glob("*.data"))
    busy = agent.start("wanted")
    agent.first.err.until(f"tensorsnoop: following process {busy}")
    deadline = time.monotonic() + TIMEOUT
    while oldest.exists():
        assert time.monotonic() < deadline
        agent.first.ask(f"tell {busy} four_sites 1")
        agent.first.ask(f"read {busy}")
        time.sleep(0.05)
    assert agent.first.ask(f"end {agent.pid} 15") == 0
    paths = sorted(agent.traces.glob("*.data"))
    assert sum(path.stat().st_size for path in paths) <= MAX_SIZE
    assert (agent.traces / "notes.txt").exists()
    report = Reports(paths[-2]).json("peak", "--pid", agent.leaker)
    assert report["complete"]
    assert report["sites"][0]["name"] == "leak"
    assert report["bytes"] > 50e6
