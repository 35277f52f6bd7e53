import functools
import os
from collections.abc import Sequence

import click
from click.core import ParameterSource

from tracer.analysis.leaks.judge import Answer
from tracer.analysis.replay.view import Selection, View
from tracer.capture.processes.launch import sudo_caller
from tracer.cli import progress
from tracer.cli.jobs import require_one_target
from tracer.cli.oom import offer_to_the_oom_killer
from tracer.cli.options import json_option, output_option
from tracer.cli.output import print_report, say
from tracer.cli.quantities import Seconds
from tracer.cli.reading import open_input
from tracer.reports.commands.explain import ExplainReport
from tracer.reports.exports.saving import require_savable, save_file
from tracer.reports.findings.assessment import Assessment
from tracer.reports.findings.scene import Scene

# On a slow host much is recorded between the last look and the stop, and then that counts too.
_LEAST_SHARE_DECIDED = 2 / 3


def print_answer(
    paths: Sequence[str], page: str | None, as_json: bool, scene: Scene | None = None, decided_ns: int | None = None
) -> None:
    with progress.bar() as bar, open_input(paths, bar) as trace:
        assessment = Assessment(View(trace), scene)
        # The moments that it took to stop must not undo the answer for which it stopped.
        is_undecided = assessment.growth and assessment.growth.answer is Answer.UNDECIDED
        earliest_ns = trace.start_ns + _LEAST_SHARE_DECIDED * (trace.end_ns - trace.start_ns)
        if is_undecided and decided_ns and decided_ns >= earliest_ns:
            assessment = Assessment(View(trace, Selection(until_ns=decided_ns)), scene)
        print_report(ExplainReport(assessment), as_json)
        if page:
            # The page's charts take longer to import than most answers do to find.
            from tracer.reports.exports.html import html

            save_file(page, html(assessment), sudo_caller(), "--html")
            say(f"wrote {page}")


def _check_usage(pid: int | None, paths: Sequence[str], command: Sequence[str], trace: str, page: str | None) -> None:
    require_one_target("give one of -p PID, -i FILE, or a command after --", pid, paths, command)
    source = click.get_current_context().get_parameter_source
    if paths and ParameterSource.COMMANDLINE in (source("duration"), source("path")):
        raise click.UsageError("-d and -o are for a recording, so they cannot go with -i")
    if page is not None and (page in ("", "-") or os.path.realpath(page) == os.path.realpath(trace)):
        raise click.UsageError("--html needs a file of its own, such as report.html")


@click.command(context_settings={"allow_interspersed_args": False})
@click.option("-p", "--pid", type=click.IntRange(1), metavar="PID", help="The job to examine.")
@click.option("-d", "--duration", type=Seconds(), help="Record for this long. [default: until there is an answer]")
@click.option(
    "-i",
    "--input",
    "paths",
    multiple=True,
    type=click.Path(readable=False),
    metavar="FILE",
    help="Explain a trace, a folder of them or a quoted pattern. Repeat it for more.",
)
@output_option
@click.option("--html", "page", type=click.Path(readable=False), metavar="FILE", help="Write a web page too.")
@click.option("--heap/--no-heap", default=True, help="Follow the heap if it grows, to find the line. [default: on]")
@json_option
@click.argument("command", nargs=-1, type=click.UNPROCESSED)
def explain(
    pid: int | None,
    duration: float | None,
    paths: tuple[str, ...],
    path: str,
    page: str | None,
    heap: bool,
    as_json: bool,
    command: tuple[str, ...],
) -> None:
    """Say what is wrong with a job, and the line to change.

    \b
      sudo tensorsnoop explain -p 4242
      sudo tensorsnoop explain --html report.html -- venv/bin/python train.py
      tensorsnoop explain -i tensorsnoop.data
    """
    _check_usage(pid, paths, command, path, page)
    if page:
        require_savable(page, "--html")
    if paths:
        offer_to_the_oom_killer()
        return print_answer(paths, page, as_json)
    # Reading a trace needs nothing from capture.
    from tracer.cli.explaining.live import Explainer

    explainer = Explainer(path, duration, heap, functools.partial(print_answer, [path], page, as_json))
    if not pid:
        return explainer.run(command)
    if report := explainer.attach(pid):
        print_report(report, as_json)
        if page:
            say(f"warning: {page} was not written, as a page needs a recording")
