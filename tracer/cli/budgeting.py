"""Declares the options that make a recording cheaper."""

import re
from typing import Any

import click

from tracer.cli.quantities import Size

SAMPLE_BYTES = Size(0, 1 << 32)


class Percent(click.ParamType[float]):
    name = "percent"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> float:
        match = re.fullmatch(r"\s*(\d{1,3}(?:\.\d{1,6})?|\.\d{1,6})\s*%\s*", str(value), re.ASCII)
        if not match or not 0.01 <= float(match[1]) <= 100:
            self.fail(f"{value!r} is not a percentage from 0.01% to 100%; write it like 1% or 0.5%", param, ctx)
        return float(match[1]) / 100


sample_option = click.option(
    "--sample-bytes", type=SAMPLE_BYTES, default="0", help="Record one allocation in about this many bytes."
)
budget_option = click.option(
    "--budget",
    type=Percent(),
    callback=lambda _, __, value: value or 0.0,
    help="Slow no thread by more than this, such as 1%, by detaching between windows.",
)
