import json
import sys
from collections.abc import Iterator

import click

from tracer.analysis.memory.stack_sums import Measure
from tracer.analysis.replay.view import View
from tracer.capture.processes.launch import sudo_caller
from tracer.cli import progress
from tracer.cli.options import memory_limit_option
from tracer.cli.output import print_lines, say
from tracer.cli.reading import reads_trace, require_memory
from tracer.failures import Failure
from tracer.reports.exports.saving import gathered, save_file, save_folder
from tracer.reports.parts import text
from tracer.reports.parts.provenance import caveats
from tracer.reports.sql.schema import TABLES

_PROFILES = ("perf-script", "folded", "pprof")
_FORMATS = ("html", *_PROFILES, "chrome", "snapshot", "parquet", "csv")
_BINARY = ("pprof", "snapshot")


def _default_measure(view: View) -> Measure:
    recording = view.definitions.recording
    if recording.wall:
        return Measure.WALL
    return Measure.ALLOCATED if recording.memory else Measure.CPU


def _measure(view: View, name: str | None) -> Measure:
    """Returns the measure to export, and fails if the trace does not have it."""
    recording = view.definitions.recording
    measure = Measure(name) if name else _default_measure(view)
    if measure is Measure.WALL and not recording.wall:
        raise Failure(f"{view.trace.path} has no waits", "Record again with --wall.")
    if measure is Measure.CPU and not recording.cpu_hertz:
        raise Failure(f"{view.trace.path} has no clock samples", "Record again with --cpu.")
    if measure is Measure.OPS and not recording.ops:
        raise Failure(f"{view.trace.path} has no op times", "Record again with --ops.")
    if not measure.is_time:
        require_memory(view)
    return measure


def _pieces(view: View, form: str, measure: str | None, table: str | None, memory_limit: int) -> Iterator[bytes]:
    """Returns an export's bytes in pieces. Formats are imported on demand, as some need DuckDB or protobuf."""
    match form:
        case "html":
            from tracer.reports.exports.html import html
            from tracer.reports.findings.assessment import Assessment

            return html(Assessment(view))
        case "perf-script":
            from tracer.reports.exports.perf_script import perf_script

            return perf_script(view, _measure(view, measure))
        case "folded":
            from tracer.reports.exports.folded import folded

            return folded(view, _measure(view, measure))
        case "pprof":
            from tracer.reports.exports.pprof import pprof

            return pprof(view, _measure(view, measure))
        case "chrome":
            from tracer.reports.exports.chrome import chrome

            return chrome(view)
        case "snapshot":
            from tracer.reports.exports.snapshot import snapshot

            require_memory(view)
            return snapshot(view, say)
        case _:
            from tracer.reports.exports.csv import csv

            return csv(view, table or ("allocations" if view.definitions.recording.memory else "samples"), memory_limit)


def _save_parquet(view: View, path: str, memory_limit: int) -> int:
    from tracer.reports.exports.parquet import parquet, recording_key

    return save_folder(path, lambda folder: parquet(view, folder, memory_limit), recording_key(view), sudo_caller())


def _check_usage(form: str, path: str, as_json: bool, measure: str | None, table: str | None) -> None:
    if measure and form not in _PROFILES:
        raise click.UsageError(f"--measure is for {', '.join(_PROFILES)}")
    if table and form != "csv":
        raise click.UsageError("--table is for csv; parquet has every table")
    if not path:
        raise click.UsageError("-o is empty; name a file")
    if path == "-" and form == "parquet":
        raise click.UsageError("parquet is a folder; name one with -o")
    if path == "-" and as_json:
        raise click.UsageError("--json and -o - would both use standard output")
    if path == "-" and form in _BINARY and sys.stdout.isatty():
        raise click.UsageError(f"{form} is binary; name a file with -o, or use a pipe")


@click.command()
@reads_trace
@click.option("-f", "--format", "form", type=click.Choice(_FORMATS), required=True, help="What to write.")
@click.option(
    "-o",
    "--output",
    "target",
    type=click.Path(readable=False, allow_dash=True),
    required=True,
    help="A file, or - for standard output. For parquet, a folder.",
)
@click.option(
    "--measure",
    type=click.Choice([measure.value for measure in Measure]),
    help="For perf-script, folded and pprof: bytes allocated, or live at the end; CPU, op or wall time.  "
    "[default: the first of wall, allocated and cpu that the trace has]",
)
@click.option("--table", type=click.Choice(list(TABLES)), metavar="TABLE", help="For csv.  [default: allocations]")
@memory_limit_option
def export(
    view: View, as_json: bool, form: str, target: str, measure: str | None, table: str | None, memory_limit: int
) -> None:
    """Write a web page, or a file for another tool.

    \b
      tensorsnoop export --format html -o report.html
      tensorsnoop export --format pprof --measure live -o heap.pb.gz
      tensorsnoop export --format chrome --since 10s --until 12s -o trace.json
      tensorsnoop export --format folded -o - | flamegraph.pl > allocated.svg
    """
    _check_usage(form, target, as_json, measure, table)
    if target == "-":
        progress.make_way(for_good=True)
        sys.stdout.buffer.writelines(gathered(_pieces(view, form, measure, table, memory_limit)))
        sys.stdout.flush()
    elif form == "parquet":
        size = _save_parquet(view, target, memory_limit)
    else:
        size = save_file(target, _pieces(view, form, measure, table, memory_limit), sudo_caller())
    if as_json:
        print_lines([json.dumps({"format": form, "path": target, "bytes": size, "warnings": caveats(view)})])
        return
    for caveat in caveats(view):
        say(f"warning: {caveat}")
    if target != "-":
        say(f"wrote {target}: {text.size(size)}")
