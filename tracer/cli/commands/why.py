import click

from tracer.cli.options import folding_limit_option, follow_option, json_option, pid_option
from tracer.cli.output import print_report
from tracer.cli.quantities import Seconds
from tracer.failures import Failure
from tracer.reports.commands.why import WhyReport
from tracer.reports.commands.why_heap import WhyHeapReport
from tracer.target.family import read_family
from tracer.target.heap.holders import HeapReader
from tracer.target.holders import find_holders
from tracer.target.process.live import LiveProcess


@click.command()
@pid_option
@click.option("--heap", is_flag=True, help="Show the holders of any memory, such as dicts, lists and NumPy's arrays.")
@click.option("-d", "--duration", type=Seconds(), help="With --heap, read twice, this far apart, and show what grew.")
@follow_option
@folding_limit_option
@json_option
def why(pid: int, heap: bool, duration: float | None, follow: bool, limit: int | None, as_json: bool) -> None:
    """Show what holds the tensors of a running process and its children.

    \b
      tensorsnoop why -p 4242
      tensorsnoop why -p 4242 --heap -d 10
    """
    if duration is not None and not heap:
        raise Failure("-d compares two readings of the heap", "Add --heap, or leave -d out.")
    root = LiveProcess.named_by_user(pid)
    if not heap:
        return print_report(WhyReport(pid, read_family(root, follow, find_holders), limit), as_json)
    reader = HeapReader(duration or 0.0)
    if duration is not None:
        read_family(root, follow, reader.remember)
        if not root.has_memory:
            raise Failure(f"process {pid} exited before its second reading", "Try again while it runs.")
    family = read_family(root, follow, reader.largest if duration is None else reader.grown)
    print_report(WhyHeapReport(pid, family, limit, duration is not None), as_json)
