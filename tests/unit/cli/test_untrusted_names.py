"""Whatever a trace calls things, each report has the same shape, and JSON gives the name back."""

import functools
import json

import pytest
from jobs import Block, Job, frame, printed, rows

from tracer.model.definitions import Holding, Stack
from tracer.reports.parts import text

NAMES = {
    "quotes": "a\"b'c\\",
    "semicolon": "a;b,c",
    "newlines": "a\n# warning: b\r\u2028c",
    "script": "</script><!--",
    "escapes": "\x1b]0;a\x07\x1b[2J\x9b1m\x7f\u202e",
    "formula": "=SUM(A1)",
    "letters": "größe_张量",
    "not UTF-8": b"a\xff\xfe".decode(errors="surrogateescape"),
    "markup": "[bold]{0}%s[/]",
}
REPORTS = {
    "leaks": ["--min-growth", "1"],
    "peak": [],
    "report": ["-g", "-s", "site,op,node,thread"],
    "stat": [],
    "script": ["-g"],
    "steps": [],
    "diff": [],
    "explain": [],
}


def trace_with(name, path):
    """Writes a trace that has the name in every field that takes text."""
    blocks = [Block(3 * at + 1 + site, None if site else 3 * at + 3, 64, site) for at in range(40) for site in (0, 1)]
    sites = [(frame(line, name, name, name), name) for line in (1, 2)]
    job = Job(blocks, sites, length=120, chunk=60, host=name, options={"ops": True, "holders": True, "cpu_hertz": 99})
    made = job.definitions
    made.stacks[1:] = [Stack((site, 1 - site), (name,), node=name) for site in (0, 1)]
    made.processes[1].command = made.processes[1].python = made.threads[1, 100] = name
    made.holdings.append(Holding(1, 2, name, "path", 64, 1, 64))
    made.recording.warnings.append(name)
    made.recording.losses[name] = 1
    when, who = [job.at(50)], {"stack": 1, "process": 1, "tid": 100}
    job.tables = {
        "ops": rows("ops", end_ns=when, start_ns=when, **who),
        "samples": rows("samples", time_ns=when, **who),
        "out_of_memory": rows("out_of_memory", time_ns=when, **who),
    }
    return job.write(path)


@pytest.fixture(scope="module")
def traces(tmp_path_factory):
    folder = tmp_path_factory.mktemp("names")
    named = {name: trace_with(name, folder / f"{n}") for n, name in enumerate([*NAMES.values(), "harmless"])}
    return named | {None: Job().write(folder / "empty")}


@functools.cache
def report(command, path, empty, *arguments):
    inputs = [empty, path] if command == "diff" else ["-i", path]
    return printed(command, *inputs, *REPORTS[command], *arguments).replace(path, "trace")


def documents(command, output):
    return list(map(json.loads, output.splitlines())) if command == "script" else [json.loads(output)]


@pytest.mark.parametrize("name", NAMES.values(), ids=NAMES)
@pytest.mark.parametrize("command", REPORTS)
def test_a_name_stays_text(traces, command, name):
    plain, shown = (report(command, traces[each], traces[None]) for each in ("harmless", name))
    assert all(line.isprintable() for line in shown.split("\n"))
    assert shown.count("\n") == plain.count("\n")
    assert shown.count(text.clean(name)) == plain.count("harmless") > 1

    plain, shown = (report(command, traces[each], traces[None], "--json") for each in ("harmless", name))
    assert shown.isascii()
    expected = plain.replace("harmless", json.dumps(name)[1:-1])
    assert documents(command, shown) == documents(command, expected)
