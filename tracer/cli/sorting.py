"""Declares the --sort option of `report` and `peak`."""

from collections.abc import Sequence

import click

from tracer.analysis.memory.keys import NEEDS_TENSORS, SORT_KEYS
from tracer.analysis.replay.view import View
from tracer.model.errors import Failure


def _keys(_: click.Context, __: click.Parameter, value: str) -> list[str]:
    keys = list(dict.fromkeys(key.strip() for key in value.split(",")))
    if unknown := [key for key in keys if key not in SORT_KEYS]:
        raise click.BadParameter(f"{unknown[0]!r} is not one of {', '.join(SORT_KEYS)}")
    return keys


sort_option = click.option(
    "-s", "--sort", "keys", default="site", callback=_keys, metavar="KEYS", help=f"Of {', '.join(SORT_KEYS)}."
)


def require_keys(view: View, keys: Sequence[str]) -> None:
    if not view.definitions.recording.tensors and (missing := [key for key in keys if key in NEEDS_TENSORS]):
        raise Failure(f"{view.trace.path} cannot be sorted by {missing[0]}", "Record again with --tensors.")
