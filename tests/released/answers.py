"""What the commands say of a trace, as JSON. Run this under a release to save its answers beside its traces."""

import contextlib
import json
import lzma
import sys
from pathlib import Path

import click
from click.testing import CliRunner

import tensorsnoop
from tracer.cli import main
from tracer.failures import Failure

TRACES = Path(__file__).parent / "traces"
QUESTIONS = [
    *("stat", "leaks", "peak", "steps", "report", "report -g --sort op,thread", "report --sort phase,device"),
    *("stat --since 0.3 --until -0.3", "leaks --since 0.3 --min-growth 1k", "peak --until -0.3 --device cpu"),
    *("report --sort category,module,name,shape", "peak --sort category", "script", "script --since -0.5 --native"),
    "explain",
]
# Several recordings read as one.
SETS = {"ops+workers": ["ops.data", "workers.data"], "budget+gpu": ["budget.data", "gpu.data"]}


def inputs():
    """Returns the arguments of -i for each trace or set of traces, by its name."""
    return {path.stem: [path.name] for path in sorted(TRACES.iterdir()) if path.suffix != ".xz"} | SETS


def _ask(*words):
    """Returns the JSON documents that a command prints, or None if it refuses the trace."""
    result = CliRunner().invoke(main.tensorsnoop, [*words, "--json"])
    if isinstance(result.exception, Failure) or result.exit_code == click.UsageError.exit_code:
        return None
    assert result.exit_code == 0, result.exception
    by_line = words[0] in ("script", "query")
    return list(map(json.loads, result.stdout.splitlines())) if by_line else json.loads(result.stdout)


def answers(paths):
    named = [word for path in paths for word in ("-i", path)]
    with contextlib.chdir(TRACES):
        found = {question: _ask(*question.split(), *named) for question in QUESTIONS}
        found["diff"] = _ask("diff", "plain.data", paths[0])
        for table in tensorsnoop.TABLES:
            found[f"query {table}"] = _ask("query", *named, f"FROM {table} ORDER BY ALL")
    return found


def saved(name):
    return json.loads(lzma.decompress((TRACES / f"{name}.json.xz").read_bytes()))


if __name__ == "__main__":
    for name in sys.argv[1:] or inputs():
        (TRACES / f"{name}.json.xz").write_bytes(lzma.compress(json.dumps(answers(inputs()[name])).encode()))
