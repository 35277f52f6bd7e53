"""Tells whether a series of live bytes is growing. docs/leaks.md gives the reasoning."""

from dataclasses import dataclass

import numpy as np

from tracer.model.tables import Integers, Mask

BINS = 120
_MIN_TAIL = BINS // 24
_MIN_PART = 5
_MANY_RISES = 20


@dataclass(frozen=True)
class Trend:
    bytes_per_bin: float
    first_bin: int
    last_bin: int
    levelled_off: bool

    @property
    def bytes(self) -> float:
        return self.bytes_per_bin * (self.last_bin - self.first_bin)


def _longest_run(mask: Mask) -> int:
    edges = np.flatnonzero(np.diff(np.concatenate(([0], mask, [0]))))
    return int((edges[1::2] - edges[::2]).max(initial=0))


def _steady_rate(kept: Integers, first: int, last: int) -> float:
    """Returns bytes per bin, if each third of the span rises and the last keeps up. One jump does not count."""
    if last - first < 3 * _MIN_PART:
        return 0.0
    marks = np.linspace(first, last, 4).round().astype(int)
    rates = np.diff(kept[marks]) / np.diff(marks)
    typical = float(np.median(rates))
    if rates.min() <= 0 or rates[-1] < typical / 4:
        return 0.0
    return float(kept[last] - kept[first]) / (last - first) if rates.max() <= 2 * typical else typical


def _rate_in_bursts(kept: Integers, rises: Integers) -> float:
    """Returns bytes per bin, if three jumps or more are alike and evenly spaced, as once an epoch."""
    starts = rises[np.concatenate(([True], np.diff(rises) > 2))]
    if len(starts) < 3:
        return 0.0
    sizes, gaps = np.diff(np.append(kept[starts - 1], kept[-1])), np.diff(starts)
    alike = sizes.max() <= 2 * sizes.min() and gaps.max() <= 2 * gaps.min()
    return float(sizes[1:].sum() / gaps.sum()) if alike else 0.0


def find_trend(floors: Integers) -> Trend | None:
    """`floors` has the fewest bytes that were live in each bin."""
    # The bytes that never came back. Whatever a step takes and returns is gone from this.
    kept = np.minimum.accumulate(floors[::-1])[::-1]
    # What was taken at the very end has had no time to come back, judging by how long that took before.
    last = len(floors) - 1 - max(_MIN_TAIL, _longest_run(floors > kept) + 1)
    if last < 3 * _MIN_PART or kept[last] <= kept[0]:
        return None
    kept = kept[: last + 1]
    rises = np.flatnonzero(np.diff(kept)) + 1
    # Later starts leave out warm-up, and find a leak that began during the recording.
    for first in (0, last // 3, last // 2, 2 * last // 3):
        own = rises[rises > first]
        if not len(own):
            break
        rate = _rate_in_bursts(kept, own) if len(own) < _MANY_RISES else 0.0
        # From after the first rise, which may be a whole buffer taking over from an older one.
        rate = rate or _steady_rate(kept, min(int(own[0]), 2 * last // 3), last)
        if not rate:
            continue
        # A trickle does not keep alive the verdict on a much faster growth that has stopped.
        final = int(own[np.searchsorted(kept[own], kept[-1] - rate / 2)])
        if last - final <= max(BINS // 12, 1.5 * np.diff(own).max(initial=0)):
            return Trend(rate, max(0, int(own[0]) - int(np.median(np.diff(own)))), len(floors), False)
    final = int(rises[np.searchsorted(kept[rises], 0.99 * kept[-1] + 0.01 * kept[0])])
    # Anything shorter than half of the recording is warm-up.
    rate = _steady_rate(kept, 0, final) if final >= BINS // 2 else 0.0
    return Trend(rate, 0, final, True) if rate else None
