"""What the commands that read a trace have in common."""

import functools
import re
from collections.abc import Callable
from typing import Any

import click

from tracer.analysis.view import Selection, View
from tracer.cli.debug_info import add_debug_info, debug_dir_option
from tracer.cli.output import DEFAULT_TRACE, json_option
from tracer.cli.quantities import Moment, MomentType
from tracer.model.devices import TYPE_NAMES
from tracer.model.errors import Failure
from tracer.store.opening import open_traces


def _devices(_: click.Context, __: click.Parameter, values: tuple[str, ...]) -> tuple[str, ...]:
    names = tuple(name.strip().lower() for value in values for name in value.split(","))
    for name in names:
        if not re.fullmatch(rf"({'|'.join(TYPE_NAMES)}|device\d+)(:\d+)?", name):
            raise click.BadParameter(f"{name!r} is not a device; write it like cpu, cuda or cuda:0")
    return tuple("cpu" if name.startswith("cpu") else name for name in names)


def _ids(_: click.Context, __: click.Parameter, values: tuple[str, ...]) -> tuple[int, ...]:
    words = [word.strip() for value in values for word in value.split(",")]
    if not all(re.fullmatch(r"[0-9]{1,9}", word) for word in words):
        raise click.BadParameter("give numbers, with commas between them")
    return tuple(map(int, words))


def require_memory(view: View) -> None:
    if not view.definitions.recording.memory:
        raise Failure(f"{view.trace.path} has clock samples only", "Record again without --cpu, or add --memory.")


def reads_trace(command: Callable[..., None]) -> Callable[..., None]:
    """Adds the input and filter options, and calls the command with the View that they make."""

    @click.option(
        "-i",
        "--input",
        "paths",
        multiple=True,
        default=[DEFAULT_TRACE],
        type=click.Path(readable=False),
        metavar="FILE",
        help=f"A trace, a folder of them or a quoted pattern; repeat it for more.  [default: {DEFAULT_TRACE}]",
    )
    @click.option(
        "--since",
        type=MomentType(),
        help="From this time after the start (2.5, 90s) or before the end (-1m).",
    )
    @click.option("--until", type=MomentType(), help="Up to this time. @N is a time as --json prints it.")
    @click.option(
        "--device",
        "devices",
        multiple=True,
        callback=_devices,
        metavar="DEVICE",
        help="Only cpu, cuda, cuda:0...",
    )
    @click.option("--pid", "pids", multiple=True, callback=_ids, metavar="PIDS", help="Only these processes.")
    @click.option("--tid", "tids", multiple=True, callback=_ids, metavar="TIDS", help="Only these threads.")
    @click.option("--native", "plumbing", is_flag=True, help="Show the interpreter's and dispatcher's frames too.")
    @debug_dir_option
    @json_option
    @functools.wraps(command)
    def with_view(
        paths: tuple[str, ...],
        since: Moment | None,
        until: Moment | None,
        devices: tuple[str, ...],
        pids: tuple[int, ...],
        tids: tuple[int, ...],
        plumbing: bool,
        debug_folders: tuple[str, ...],
        **options: Any,
    ) -> None:
        with open_traces(paths) as trace:
            since_ns, until_ns = (m.resolve(trace.start_ns, trace.end_ns) if m else None for m in (since, until))
            if since_ns and until_ns and since_ns > until_ns:
                raise click.UsageError("--since is later than --until")
            if debug_folders:
                add_debug_info(trace.definitions, debug_folders)
            command(View(trace, Selection(since_ns, until_ns, devices, pids, tids), plumbing), **options)

    return with_view
