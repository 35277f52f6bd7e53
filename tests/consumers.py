"""Loads exports in the real tools that they are for."""

import re
import subprocess

from conftest import need_program
from harness import TIMEOUT


def _output(*command, **options):
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, timeout=TIMEOUT, **options)
    assert result.returncode == 0, result.stderr
    return result.stdout


def pprof(path, *options):
    """What `go tool pprof` prints for a profile in a file."""
    need_program("go")
    return _output("go", "tool", "pprof", *options, path)


def pprof_top(path, sample_type, *options):
    """The total, and (flat, cumulative) by function, in the profile's own unit. `-lines` adds the line to each name."""
    unit = "bytes" if sample_type.endswith("_space") else "ns" if sample_type in ("cpu", "self_time") else "count"
    top = pprof(path, "-top", "-nodefraction=0", f"-sample_index={sample_type}", f"-unit={unit}", *options)
    rows = re.findall(r"^ *(\d+)\w* +\S+% +\S+% +(\d+)\w* +\S+% +(.*)$", top, re.MULTILINE)
    total = int(re.search(r"of (\d+)\w* total", top)[1])
    return total, {name: (int(flat), int(cumulative)) for flat, cumulative, name in rows}
