"""Loads exports in the real tools that they are for."""

import contextlib
import functools
import importlib.util
import os
import re
import shutil
import subprocess
import sys
import urllib.error
import urllib.request
from pathlib import Path
from xml.etree import ElementTree

from conftest import need_program, unavailable
from harness import TIMEOUT
from prometheus_client.parser import text_string_to_metric_families

# Debian ships Brendan Gregg's script in libdevel-nytprof-perl.
FLAMEGRAPH_PL = Path("/usr/share/perl5/Devel/NYTProf/flamegraph.pl")
DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def _output(*command, **options):
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, timeout=TIMEOUT, **options)
    assert result.returncode == 0, result.stderr
    return result.stdout


def pprof(path, *options):
    """Returns what `go tool pprof` prints for a profile in a file."""
    need_program("go")
    return _output("go", "tool", "pprof", *options, path)


def pprof_top(path, sample_type, *options):
    """Returns the total, and (flat, cumulative) by function, in the profile's own unit."""
    unit = "bytes" if sample_type.endswith("_space") else "ns" if sample_type in ("cpu", "self_time") else "count"
    top = pprof(path, "-top", "-nodefraction=0", f"-sample_index={sample_type}", f"-unit={unit}", *options)
    rows = re.findall(r"^ *(\d+)\w* +\S+% +\S+% +(\d+)\w* +\S+% +(.*)$", top, re.MULTILINE)
    total = int(re.search(r"of (\d+)\w* total", top)[1])
    return total, {name: (int(flat), int(cumulative)) for flat, cumulative, name in rows}


def _boxes(svg):
    """Returns the largest amount that a flame graph shows for each name."""
    titles = (title.text for title in ElementTree.fromstring(svg).iter("{http://www.w3.org/2000/svg}title"))
    found = [re.fullmatch(r"(.*) \(([\d,]+) \w+, [\d.]+%\)", title).groups() for title in titles]
    return dict(sorted((name, int(amount.replace(",", ""))) for name, amount in found))


def flame_graph_of_folded(path):
    if not FLAMEGRAPH_PL.exists():
        unavailable("libdevel-nytprof-perl is not installed")
    return _boxes(_output("perl", FLAMEGRAPH_PL, "--minwidth", 0, path))


def flame_graph_of_perf_script(path):
    """Draws the file with cargo-flamegraph, which runs $PERF and parses its output. Here $PERF prints the file."""
    program, perf, svg = Path(sys.executable).with_name("flamegraph"), path.with_name("perf"), path.with_name("out.svg")
    if not program.exists():
        need_program("flamegraph")
        program = "flamegraph"
    perf.write_text(f"#!/bin/sh\nexec cat '{path}'\n")
    perf.chmod(0o700)
    _output(program, "--perfdata", path, "--min-width", 0, "-o", svg, env=os.environ | {"PERF": str(perf)})
    return _boxes(svg.read_text())


@functools.cache
def memory_viz():
    """Loads torch.cuda._memory_viz by its path. It does not need torch, which takes seconds to import."""
    torch = importlib.util.find_spec("torch")
    if torch is None:
        unavailable("torch is not installed")
    spec = importlib.util.spec_from_file_location("memory_viz", Path(torch.origin).parent / "cuda/_memory_viz.py")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def holistic_trace_analysis(path):
    """Loads a Chrome trace in HolisticTraceAnalysis, and returns the rank and the table of events that it finds."""
    if not importlib.util.find_spec("hta"):
        unavailable("holistictraceanalysis is not installed")
    from hta.common.trace import Trace

    trace = Trace(trace_files=[str(path)], trace_dir=str(path.parent))
    trace.parse_traces(use_multiprocessing=False)
    trace.decode_symbol_ids(use_shorten_name=False)
    ((rank, events),) = trace.traces.items()
    return rank, events


@contextlib.contextmanager
def chromium():
    need_program("chromium")
    from playwright.sync_api import sync_playwright

    quiet = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=quiet)
        yield browser
        browser.close()


def fetch(url):
    try:
        with DIRECT.open(url, timeout=30) as response:
            return response.read()
    except urllib.error.URLError:
        return b""


def samples(agent, name):
    families = text_string_to_metric_families(fetch(f"{agent.url}/metrics").decode())
    return [sample for family in families for sample in family.samples if sample.name == f"tensorsnoop_{name}"]
