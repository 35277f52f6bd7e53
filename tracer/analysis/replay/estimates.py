"""Computes 95% intervals for totals of bytes that rest on samples, on windows, or on both."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence

import numpy as np
from numpy.typing import NDArray

from tracer.analysis.replay.batch import Amounts
from tracer.analysis.replay.grouping import Key, group
from tracer.analysis.replay.view import View

Interval = tuple[int, int]
Z_95 = 1.96
# Windows are dealt into this many groups, whose spread gives the variance.
_GROUPS = 16
# Student's t at 97.5%, by the number of groups. One window tells nothing of the others.
_T = (math.inf, math.inf, 12.71, 4.3, 3.18, 2.78, 2.57, 2.45, 2.36, 2.31, 2.26, 2.23, 2.2, 2.18, 2.16, 2.14, 2.13)


def skewed_interval(estimate: float, margin: float) -> tuple[float, float]:
    """A total of few samples is skewed. As for a Poisson count, the true one may lie further above than below."""
    shift = margin**2 / (2 * estimate) if estimate else 0.0
    reach = math.hypot(margin, shift)
    return max(0.0, estimate + shift - reach), estimate + shift + reach


class Variances:
    """Keeps variances by keys whose second number is the process."""

    def __init__(self, view: View) -> None:
        self._view = view
        # Each key's variance from sampling, then its weighted bytes in each group of windows.
        self._sums: dict[Key, NDArray[np.float64]] = defaultdict(lambda: np.zeros(1 + _GROUPS))

    def add(self, columns: Sequence[NDArray[np.integer]], flow: Amounts) -> None:
        if not self._view.is_estimate or not len(rows := flow.rows):
            return
        (keys, codes), weighted = group(columns), rows["bytes"] * flow.weights
        windows = np.zeros(len(rows), np.int64)
        for number, coverage in self._view.coverage.items():
            own = rows["process"] == number
            windows[own] = np.maximum(np.searchsorted(coverage.opened_ns, rows["alloc_ns"][own], "right") - 1, 0)
        sums = np.zeros((len(keys), 1 + _GROUPS))
        np.add.at(sums[:, 0], codes, weighted**2 * (1 - 1 / rows["weight"]))
        np.add.at(sums, (codes, 1 + windows % _GROUPS), weighted)
        for key, row in zip(keys, sums, strict=True):
            self._sums[key] += row

    def _squared_margin(self, process: int, sums: NDArray[np.float64]) -> float:
        coverage, sampling = self._view.coverage.get(process), Z_95**2 * float(sums[0])
        if coverage is None or not coverage.has_gaps:
            return sampling
        count = min(_GROUPS, len(coverage.seen_ns))
        if count < 2:
            return float(sums[1:].sum()) ** 2
        seen = np.bincount(np.arange(len(coverage.seen_ns)) % _GROUPS, np.maximum(coverage.seen_ns, 1), _GROUPS)
        residuals = sums[1:] - sums[1:].sum() * seen / seen.sum()
        between = _T[count] ** 2 * float((residuals**2).sum()) * count / (count - 1)
        return max(sampling, between * (1 - coverage.share) + sampling * coverage.share)

    def interval(self, keys: Iterable[Key], estimate: int) -> Interval:
        by_process: dict[int, NDArray[np.float64]] = defaultdict(lambda: np.zeros(1 + _GROUPS))
        for key in keys:
            by_process[key[1]] += self._sums[key]
        margin = math.sqrt(sum(self._squared_margin(process, sums) for process, sums in by_process.items()))
        low, high = skewed_interval(estimate, margin)
        return math.floor(low), math.ceil(high)

    def overall(self, estimate: int) -> Interval:
        return self.interval(list(self._sums), estimate)
