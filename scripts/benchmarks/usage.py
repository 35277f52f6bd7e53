"""Reads what a command or a recorder's BPF programs have used, for several of the benchmarks."""

import contextlib
import json
import os
import re
import subprocess
import time
from pathlib import Path
from typing import NamedTuple

from harness import COMMAND

from tracer.capture.bpf import syscall

_BPF_ENABLE_STATS = 32


class ProgramTotals(NamedTuple):
    nanoseconds: int
    runs: int


def measured(*arguments):
    """Runs tensorsnoop with --json. Returns the answer, the elapsed and the CPU seconds, and the peak RSS in bytes."""
    began = time.monotonic()
    # A child's peak RSS starts from its parent's, so the caller must be small.
    with subprocess.Popen([*COMMAND, *map(str, arguments), "--json"], stdout=subprocess.PIPE) as reader:
        answer = json.load(reader.stdout)
        usage = os.wait4(reader.pid, 0)[2]
    return answer, time.monotonic() - began, usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024


def fdinfos(pid):
    """Yields the fdinfo of each of a process's descriptors, except those that it closes meanwhile."""
    for path in Path(f"/proc/{pid}/fdinfo").iterdir():
        with contextlib.suppress(OSError):
            yield path.read_text()


@contextlib.contextmanager
def bpf_statistics():
    """Has the kernel time and count the runs of BPF programs."""
    descriptor = syscall.bpf(_BPF_ENABLE_STATS, "I", 0)
    try:
        yield
    finally:
        os.close(descriptor)


def program_totals(pid):
    """Sums those statistics over the programs that a process has open."""
    text = "".join(fdinfos(pid))

    def total(name):
        return sum(map(int, re.findall(rf"^{name}:\s*(\d+)", text, re.MULTILINE)))

    return ProgramTotals(total("run_time_ns"), total("run_cnt"))
