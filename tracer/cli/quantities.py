"""Sizes and times as people type them."""

import re
from dataclasses import dataclass
from typing import Any

import click

_NUMBER_AND_UNIT = re.compile(r"\s*(\d+\.?\d*|\.\d+)\s*([a-zµ]*)\s*", re.IGNORECASE)
_BYTES = {"": 1, "b": 1} | {
    letter + suffix: (1000 if suffix == "b" else 1024) ** power
    for power, letter in enumerate("kmgt", 1)
    for suffix in ("", "i", "ib", "b")
}
_SECONDS = {
    "": 1,
    "s": 1,
    "ns": 1e-9,
    "us": 1e-6,
    "µs": 1e-6,
    "ms": 1e-3,
    "m": 60,
    "min": 60,
    "h": 3600,
    "d": 86400,
}


def _scaled(value: str, units: dict[str, Any]) -> float | None:
    match = _NUMBER_AND_UNIT.fullmatch(value)
    if match and len(match[1]) < 20 and match[2].lower() in units:
        return float(float(match[1]) * units[match[2].lower()])
    return None


class Size(click.ParamType[int]):
    name = "size"

    def __init__(self, least: int = 0, most: int = 1 << 60) -> None:
        self._least, self._most = least, most

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> int:
        size = _scaled(str(value), _BYTES)
        if size is None:
            self.fail(f"{value!r} is not a size; write it like 4096, 512k, 100MB or 1.5GiB", param, ctx)
        if not self._least <= size <= self._most:
            limit = f"at least {self._least >> 10}k" if size < self._least else f"at most {self._most >> 20}M"
            self.fail(f"it must be {limit}", param, ctx)
        return int(size)


class Seconds(click.ParamType[float]):
    name = "time"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> float:
        seconds = _scaled(str(value), _SECONDS)
        if not seconds:
            self.fail(f"{value!r} is not a time above zero; write it like 5, 250ms, 90s or 2m", param, ctx)
        return seconds


@dataclass(frozen=True)
class Moment:
    nanoseconds: int
    anchor: str  # "start", "end" or "clock".

    def resolve(self, start_ns: int, end_ns: int) -> int:
        offset = {"start": start_ns + self.nanoseconds, "end": end_ns - self.nanoseconds}
        return max(1, min(offset.get(self.anchor, self.nanoseconds), 1 << 62))


class MomentType(click.ParamType[Moment]):
    name = "time"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Moment:
        if re.fullmatch(r"@\d{1,19}", value):
            return Moment(int(value[1:]), "clock")
        seconds = _scaled(value.removeprefix("-"), _SECONDS)
        if seconds is None:
            self.fail(f"{value!r} is not a time; write it like 2.5, 90s, -1m or @NANOSECONDS", param, ctx)
        return Moment(round(seconds * 1e9), "end" if value.startswith("-") else "start")
