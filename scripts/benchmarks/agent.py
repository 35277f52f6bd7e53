"""The agent's processor time, memory, descriptors and map entries, with targets that it alone can see."""

import contextlib
import os
import re
import sys
import time
from pathlib import Path

from harness import COMMAND, TARGETS, Started, children_of

# Each has a small share of a core, and is still busy enough to spend all of its budget.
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
    """Of the agent and its helpers: processor seconds, resident bytes and descriptors."""
    seconds = resident = 0
    for each in _family(pid):
        with contextlib.suppress(OSError):
            fields = Path(f"/proc/{each}/stat").read_text().rpartition(")")[2].split()
            seconds += sum(map(int, fields[11:15])) / os.sysconf("SC_CLK_TCK")
            resident += int(fields[21]) * os.sysconf("SC_PAGE_SIZE")
    return seconds, resident, len(os.listdir(f"/proc/{pid}/fd"))


def descriptor_facts(pid):
    """Yields what the kernel says of each descriptor that stays open meanwhile."""
    for path in Path(f"/proc/{pid}/fdinfo").iterdir():
        with contextlib.suppress(OSError):
            yield path.read_text()


def bpf_objects(pid):
    """The kernel's IDs of the links, programs and maps that a process has open, and the bytes in those maps."""
    ids, locked = set(), {}
    for text in descriptor_facts(pid):
        ids.update((kind, int(number)) for kind, number in re.findall(r"^(link|prog|map)_id:\s+(\d+)", text, re.M))
        locked |= {number: int(size) for size, number in re.findall(r"memlock:\s+(\d+)\nmap_id:\s+(\d+)", text)}
    return ids, sum(locked.values())


@contextlib.contextmanager
def running(folder, targets, workers):
    """Gives the agent's PID, its address, and a function that stops it."""
    (folder / "target.py").write_text(TARGET.format(targets=str(TARGETS)))
    settings = f'[[targets]]\ncommand = "target.py"\n[traces]\nfolder = "{folder}/traces"\nmax_size = "20M"\n'
    (folder / "agent.toml").write_text(f"{settings}[metrics]\nlisten = 0\n")
    first = Started(
        ["unshare", "--pid", "--fork", "--mount-proc", "--kill-child", sys.executable, TARGETS / "in_namespace.py"]
    )
    try:
        first.out.until("READY")
        for pid in [first.ask(f"start {sys.executable} {folder}/target.py {workers}") for _ in range(targets)]:
            first.ask(f"read {pid}")
        inside = first.ask(f"start {COMMAND[0]} agent -c {folder}/agent.toml")
        url = first.err.until("tensorsnoop: serving").partition(",")[0]
        yield children_of(children_of(first.pid)[0])[-1], url, lambda: first.ask(f"end {inside} 15")
    finally:
        first.kill()


def run(folder):
    with running(folder, 8, 0) as (pid, _, _):
        peak = 0
        for _ in range(90):
            time.sleep(1)
            peak = max(peak, usage(pid)[1])
        before, _, _ = usage(pid)
        time.sleep(60)
        after, resident, _ = usage(pid)
    print(f"\nagent with 8 targets, after 90 s: {(after - before) / 60:.2%} of a core", end=", ")
    print(f"{resident / 1e6:.0f} MB; at most {peak / 1e6:.0f} MB before")
