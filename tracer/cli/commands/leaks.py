import click

from tracer.analysis.leaks.answer import DEFAULT_MIN_GROWTH
from tracer.analysis.leaks.find import find_leaks
from tracer.analysis.leaks.judge import Answer
from tracer.analysis.replay.view import View
from tracer.cli.options import limit_option
from tracer.cli.output import print_and_gate, say
from tracer.cli.quantities import Size
from tracer.cli.reading import reads_trace, require_memory
from tracer.failures import Failure
from tracer.reports.commands.leaks import LeaksReport
from tracer.reports.parts.answer import evidence


@click.command()
@reads_trace
@click.option("--min-growth", type=Size(), help="The least growth that counts. [default: 1MiB]")
@click.option("--within", metavar="FUNCTION", help="Only what was made under this function, and outlived it.")
@click.option("--fail-over", type=Size(), help="Exit with status 3 if the leaking lines grew by more than this.")
@limit_option
def leaks(
    view: View, as_json: bool, min_growth: int | None, within: str | None, fail_over: int | None, limit: int
) -> None:
    """Tell whether a job leaks, and name the lines.

    \b
      tensorsnoop leaks
      tensorsnoop leaks --since 1m --min-growth 64k
      tensorsnoop leaks --within export --fail-over 0
    """
    require_memory(view)
    within = within.rpartition(".")[2] if within else None
    if within and not any(frame.name == within for frame in view.definitions.frames):
        hint = "" if view.definitions.recording.tensors else " Meta and fake tensors need `record --tensors`."
        raise Failure(
            f"nothing in {view.trace.path} was made under a function called {within}", f"Check the name.{hint}"
        )
    if min_growth is None:
        min_growth = DEFAULT_MIN_GROWTH if fail_over is None else min(DEFAULT_MIN_GROWTH, fail_over)
    found = find_leaks(view, min_growth, within)
    report = LeaksReport(view, found, limit)
    print_and_gate(report, as_json, None if fail_over is None else report.excess(fail_over))
    if fail_over is not None and found.answer is Answer.UNDECIDED:
        say(f"--fail-over passes, but the answer is undecided: {evidence(found, view.sites)}")
