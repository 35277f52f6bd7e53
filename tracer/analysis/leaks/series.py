"""A series is what every mode of recording gives to the judge: bytes, over time and over work."""

import functools
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from tracer.model.tables import Integers

Floats = NDArray[np.float64]
_MOST_PAIRED = 200


@functools.cache
def student(freedom: int, chance: float) -> float:
    """Returns the value that Student's t exceeds with the given chance."""
    # With t = sqrt(freedom) * tan(angle), the density is a power of the angle's cosine.
    angles = np.linspace(np.pi / 2, 0, 20_001)
    density = np.cos(angles) ** (freedom - 1)
    tail = np.concatenate(([0], np.cumsum(density[1:] + density[:-1])))
    return float(np.sqrt(freedom) * np.tan(np.interp(chance, tail / tail[-1] / 2, angles)))


@dataclass(frozen=True)
class Series:
    """The arrays have one entry for each moment. `work` is cumulative, and stands still while the job is idle."""

    times_ns: Integers
    work: Floats
    levels: Floats
    # Each rise is of blocks that are known not to have come back. Otherwise the levels are all that was live.
    is_kept: bool = False
    variance: float = 0.0  # Of the whole rise, where that is an estimate.

    def __len__(self) -> int:
        return len(self.levels)

    def __getitem__(self, moments: slice | Integers) -> "Series":
        return replace(self, times_ns=self.times_ns[moments], work=self.work[moments], levels=self.levels[moments])

    @property
    def rise(self) -> float:
        return float(self.levels[-1] - self.levels[0])

    @property
    def span_ns(self) -> int:
        return int(self.times_ns[-1] - self.times_ns[0])

    @property
    def progress(self) -> Floats:
        """Gives the share of the work that was done by each moment."""
        return (self.work - self.work[0]) / max(float(self.work[-1] - self.work[0]), 1e-9)

    @property
    def falls(self) -> Floats:
        """Gives how much of each moment's level was given back later."""
        return self.levels - np.minimum.accumulate(self.levels[::-1])[::-1]

    def at(self, times_ns: Integers, levels: Floats | Integers) -> "Series":
        """Makes a series of levels that were read at other times, with this one's measure of work."""
        return Series(times_ns, np.interp(times_ns, self.times_ns, self.work), levels.astype(np.float64))

    def of(self, levels: Floats | Integers) -> "Series":
        """Makes a series of other levels at the same moments."""
        return Series(self.times_ns, self.work, levels.astype(np.float64))

    def after(self, share: float) -> "Series":
        """Leaves out the first part of the work."""
        return self[max(0, int(np.searchsorted(self.progress, share, "right")) - 1) :] if share else self

    def floors(self, count: int) -> "Series":
        """Cuts the work into equal stretches, and keeps the lowest moment of each. Those are like moments."""
        stretches = np.minimum((self.progress * count).astype(np.int64), count - 1)
        order = np.lexsort((self.levels, stretches))
        return self[order[np.diff(stretches[order], prepend=-1) != 0]]

    def rises_by_part(self, count: int) -> Floats:
        """Returns the rise in each equal part of the work."""
        return np.diff(np.interp(np.linspace(0, 1, count + 1), self.progress, self.levels))

    def median_slopes(self, deviations: float) -> tuple[float, float, float]:
        """Returns Sen's estimate of the bytes a second, between its bounds. Single wild readings do not move it."""
        some = self[np.unique(np.linspace(0, len(self) - 1, min(len(self), _MOST_PAIRED)).astype(np.int64))]
        earlier, later = np.triu_indices(count := len(some), 1)
        if count < 4:
            return -np.inf, 0.0, np.inf
        seconds = np.maximum(some.times_ns[later] - some.times_ns[earlier], 1) / 1e9
        margin = min(0.5, deviations * np.sqrt(count * (count - 1) * (2 * count + 5) / 18) / 2 / len(earlier))
        slopes = (some.levels[later] - some.levels[earlier]) / seconds
        low, middle, high = np.quantile(slopes, [0.5 - margin, 0.5, 0.5 + margin]).tolist()
        return low, middle, high

    def slope_range(self, chance: float) -> tuple[float, float]:
        """Returns bounds on the bytes a second by which the floor rises. Each is wrong with the given chance."""
        if not len(self) or len(floors := self.floors(8)) < 4:
            return -np.inf, np.inf
        seconds, levels = (floors.times_ns - floors.times_ns.mean()) / 1e9, floors.levels - floors.levels.mean()
        slope = float(seconds @ levels / (seconds @ seconds))
        scatter = float(((levels - slope * seconds) ** 2).sum()) / (len(floors) - 2)
        margin = student(len(floors) - 2, chance) * float(np.sqrt(scatter / (seconds @ seconds)))
        return slope - margin, slope + margin
