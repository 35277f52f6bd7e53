"""Judges a live process from its recent snapshots, for `top` and the agent."""

from collections.abc import Mapping, Sequence
from typing import TypeVar

Where = TypeVar("Where")


def judge_rolling(history: Sequence[tuple[int, Mapping[Where, int]]]) -> dict[Where, float]:
    """Returns the bytes a second of each place that grows, given times and the bytes that were live then."""
    # A step takes and returns. Only what the whole last third has beyond the whole first third is growth.
    third, rates = len(history) // 3, {}
    first, middle, last = history[:third], history[third:-third], history[-third:]
    for place in last[0][1]:
        before, between, after = ([live.get(place, 0) for _, live in part] for part in (first, middle, last))
        # One jump, as when a cache fills, is none either.
        if max(before) < between[len(between) // 2] < min(after):
            rates[place] = 1e9 * (min(after) - max(before)) / (last[0][0] - first[-1][0])
    return rates
