"""A budget's windows, and the agent, find a slow leak under a swing of 10 GiB in each step."""

import gzip
import sys
import time
from types import SimpleNamespace

import pytest
from consumers import fetch, samples
from gpus import JOBS, MIB, PYTHON
from harness import COMMAND, TARGETS, Started, eventually, marked_line

JOB = JOBS / "allocator_job.py"
LEAK = marked_line(JOB, "# SLOW LEAK")
ROOMY = {"STANDIN_GPU_MIB": "16384"}


def test_a_budget_finds_the_leak_and_raises_none_before_it(gpu):
    job = gpu.start(JOB, **ROOMY)
    job.ask("swing 1 0")
    recording = gpu.record(job, "--budget", "5%")
    job.ask("swing 12 0")
    began = time.monotonic_ns()
    rate = job.ask(f"swing 25 {MIB // 8}")
    trace = recording.stop()
    assert not any(trace.json("stat")["losses"].values())
    assert trace.json("leaks", "--until", f"@{began}")["sites"] == []
    report = trace.json("leaks", "--since", f"@{began}")
    (site,) = report["sites"]
    assert (report["answer"], site["line"], report["estimate"]) == ("leak", LEAK, True)
    assert site["bytes_per_second"] == pytest.approx(rate, rel=0.5)


def test_the_agent_shows_the_leak_the_cache_pinned_memory_and_a_death(gpu, tmp_path):
    """The agent runs in a PID namespace with the job, so that it can find no other process."""
    (tmp_path / "agent.toml").write_text(
        f"""budget = "5%"
        scan_every = "200ms"
        targets = [{{command = "allocator_job"}}]
        traces.folder = "{tmp_path}/traces"
        metrics = {{listen = 0, growth_over = "36s"}}
        """
    )
    namespace = ["unshare", "--pid", "--fork", "--mount-proc", "--kill-child"]
    command = [*namespace, sys.executable, TARGETS / "in_namespace.py"]
    first = gpu.live.ready(gpu.live.keep(Started(command, env=gpu.environment_with(**ROOMY))))
    job = first.ask(f"start {PYTHON} {JOB}")
    assert first.ask(f"read {job}") == "READY\n"

    def ask(request):
        first.ask(f"tell {job} {request}")
        return first.ask(f"read {job}")

    ask(f"pin {4 * MIB}")
    first.ask(f"start {COMMAND[0]} agent -c {tmp_path / 'agent.toml'}")
    agent = SimpleNamespace(url=first.err.until("tensorsnoop: serving").split("/metrics")[0])
    ask(f"swing 25 {MIB // 8}")
    (growing,) = [each.labels for each in samples(agent, "site_growth_bytes_per_second") if each.value]
    assert (growing["device"], f"allocator_job.py:{LEAK} " in growing["site"]) == ("cuda:0", True)
    assert eventually(lambda: samples(agent, "pinned_bytes"))[0].value == 4 * MIB
    assert samples(agent, "gpu_reserved_bytes")[0].value >= 10 << 30
    assert b"cuda:0" in gzip.decompress(fetch(f"{agent.url}/debug/pprof/heap"))

    for request in ("be_refused 200", "swing 1 0", "fill_and_die"):
        ask(request)
    first.err.until(f"tensorsnoop: process {job} exited")
    eventually(lambda: samples(agent, "out_of_memory_total")[0].value == 2)
    assert eventually(lambda: samples(agent, "out_of_memory_deaths_total")[0].value) == 1
