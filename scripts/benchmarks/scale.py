"""Measures the recorder's memory and delays on jobs that are large in one way, at a tenth of the size and in full."""

import contextlib
import itertools
import re
import sys
import time
from pathlib import Path

from benchmarks.usage import fdinfos
from harness import TARGETS, Recording, Started, children_of, marked_line, output_of

SIZES = {
    "tensors": (100_000, 1_000_000),
    "stacks": (10_000, 100_000),
    "megabytes": (1600, 16_000),
    "processes": (6, 64),
}
JOB = TARGETS / "large.py"
SECONDS = 10
RING = "map_type:\t27\n"  # BPF_MAP_TYPE_RINGBUF, as fdinfo shows it.


def _own_bytes(pid):
    """Sums the PSS of a recorder and its helpers, which has the two rings in it."""
    total = 0
    for each in (pid, *children_of(pid)):
        with contextlib.suppress(OSError):
            rollup = Path(f"/proc/{each}/smaps_rollup").read_text()
            total += 1024 * sum(map(int, re.findall(r"^Pss: +(\d+)", rollup, re.MULTILINE)))
    return total


def _map_bytes(pid):
    """Sums the maps other than the rings."""
    sizes = {}
    with contextlib.suppress(OSError):
        for text in fdinfos(pid):
            if (found := re.search(r"memlock:\s+(\d+)\nmap_id:\s+(\d+)", text)) and RING not in text:
                sizes[found[2]] = int(found[1])
    return sum(sizes.values())


def watch(recording):
    """Returns the most that the recorder and its maps took, the longest time between flushes, and how late it ended."""
    began, flushes = time.monotonic(), []
    last_size = most = maps = 0
    for turn in itertools.count():
        if recording.popen.poll() is not None:
            break
        size = recording.trace.path.stat().st_size
        if size != last_size:
            last_size = size
            flushes.append(time.monotonic())
        if turn % 50 == 0:
            maps = max(maps, _map_bytes(recording.pid))
        most = max(most, _own_bytes(recording.pid))
        time.sleep(0.02)
    pause = max(later - earlier for earlier, later in itertools.pairwise(flushes))
    return most + maps, pause, time.monotonic() - began - SECONDS


def run(folder, kinds):
    print(f"\nrecord -d {SECONDS}")
    for kind in kinds:
        for size in SIZES[kind]:
            target = Started([sys.executable, JOB, kind, size])
            try:
                making = float(target.out.until("READY"))
                recording = Recording(folder / "trace", ["-p", target.pid, "-d", SECONDS]).attached()
                taken, pause, late = watch(recording)
                line = f"{size:>11,} {kind:<10} {taken / 1e6:5.0f} MB"
                line += f", at most {pause:.1f} s between flushes, ends {late:.1f} s late"
                if kind in ("tensors", "megabytes"):
                    began = time.monotonic()
                    output_of("census", "-p", target.pid)
                    line += f"; made in {making:.1f} s, and `census` takes {time.monotonic() - began:.1f} s"
                print(line, flush=True)
            finally:
                target.kill()
            # A quick answer counts only if it is right.
            trace = recording.finish()
            assert [site["line"] for site in trace.json("leaks")["sites"]] == [marked_line(JOB)]
            assert all(each["has_census"] for each in trace.json("stat")["processes"]), recording.err.rest()
