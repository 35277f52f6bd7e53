"""Measures the agent's processor time, memory, descriptors and maps. A PID namespace keeps it to its own targets."""

import contextlib
import os
import re
import sys
import time
from pathlib import Path

from benchmarks.usage import fdinfos
from harness import COMMAND, TARGETS, Started, children_of

# A target uses a small share of a core, but is still busy enough to spend all of its budget.
TARGET = """
import sys, time
sys.path.insert(0, {targets!r})
import torch, workloads
from torch.utils.data import DataLoader
step, loader = workloads.mlp(), DataLoader(torch.ones(60, 1024), num_workers=int(sys.argv[1]))
print("READY", flush=True)
while True:
    for _ in loader:
        for _ in range(5):
            step()
        time.sleep(0.04)
"""


def _family(pid):
    return [pid, *(each for child in children_of(pid) for each in _family(child))]


def usage(pid):
    """Returns the processor seconds and resident bytes of the agent and its helpers, and its own descriptor count."""
    seconds = resident = 0
    for each in _family(pid):
        with contextlib.suppress(OSError):
            fields = Path(f"/proc/{each}/stat").read_text().rpartition(")")[2].split()
            # These are utime, stime, cutime and cstime, and then rss.
            seconds += sum(map(int, fields[11:15])) / os.sysconf("SC_CLK_TCK")
            resident += int(fields[21]) * os.sysconf("SC_PAGE_SIZE")
    return seconds, resident, len(os.listdir(f"/proc/{pid}/fd"))


def bpf_objects(pid):
    """Returns the kernel's IDs of the links, programs and maps that a process has open, and the bytes in those maps."""
    ids, locked = set(), {}
    for text in fdinfos(pid):
        ids.update((kind, int(number)) for kind, number in re.findall(r"^(link|prog|map)_id:\s+(\d+)", text, re.M))
        locked |= {number: int(size) for size, number in re.findall(r"memlock:\s+(\d+)\nmap_id:\s+(\d+)", text)}
    return ids, sum(locked.values())


@contextlib.contextmanager
def running(folder, targets, workers):
    """Starts the agent and its targets. Yields the agent's PID, its metrics URL, and a function that stops it."""
    (folder / "target.py").write_text(TARGET.format(targets=str(TARGETS)))
    settings = f'[[targets]]\ncommand = "target.py"\n[traces]\nfolder = "{folder}/traces"\nmax_size = "20M"\n'
    (folder / "agent.toml").write_text(f"{settings}[metrics]\nlisten = 0\n")
    namespace = Started(
        ["unshare", "--pid", "--fork", "--mount-proc", "--kill-child", sys.executable, TARGETS / "in_namespace.py"]
    )
    try:
        namespace.out.until("READY")
        for pid in [namespace.ask(f"start {sys.executable} {folder}/target.py {workers}") for _ in range(targets)]:
            namespace.ask(f"read {pid}")
        pid_inside = namespace.ask(f"start {COMMAND[0]} agent -c {folder}/agent.toml")
        url = namespace.err.until("tensorsnoop: serving").partition(",")[0]
        # The agent is the last child of the namespace's init, which is the only child of `unshare`.
        init = children_of(namespace.pid)[0]
        yield children_of(init)[-1], url, lambda: namespace.ask(f"end {pid_inside} 15")
    finally:
        namespace.kill()


def run(folder):
    with running(folder, targets=8, workers=0) as (pid, _, _):
        peak = 0
        for _ in range(90):
            time.sleep(1)
            peak = max(peak, usage(pid)[1])
        before, _, _ = usage(pid)
        time.sleep(60)
        after, resident, _ = usage(pid)
    print(f"\nagent with 8 targets, after 90 s: {(after - before) / 60:.2%} of a core", end=", ")
    print(f"{resident / 1e6:.0f} MB; at most {peak / 1e6:.0f} MB before")
