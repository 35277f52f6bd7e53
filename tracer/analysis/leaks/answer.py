"""Draws one answer from the findings on all sites: leak, no leak, or undecided."""

import enum
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from tracer.analysis.attribution.sites import Phase, Sites
from tracer.analysis.leaks.judge import LEAST_RISES, Answer, Trend
from tracer.analysis.leaks.leak import Leak
from tracer.analysis.leaks.sites import ProcessJudge

DEFAULT_MIN_GROWTH = 1 << 20
_LISTED = (Trend.GROWING, Trend.LEVELLED_OFF, Trend.PAUSED)
# Steady growth that would take longer than this to reach the default minimum is not worth another recording.
_PATIENCE_SECONDS = 600
# A recording of twice the least number of rises, or of this many times the length, should settle a doubt.
LONGER = 4


class HostDoubt(enum.Enum):
    """Tells why a live job has no all-clear, though none of its lines keeps growing."""

    NOT_FOLLOWED = enum.auto()  # Its memory grows by more than its tensors do.
    NO_LINE = enum.auto()  # The same, with its heap followed.
    FEW_SCANS = enum.auto()


@dataclass(frozen=True)
class Work:
    """Describes what one process was seen to do."""

    span_ns: int
    allocations: int
    rounds: int
    is_training: bool
    swing_bytes: int | None  # How far its live tensors stray from their middle level. Windows do not show that.
    caches: int  # The sites whose new blocks replace older ones.
    warm_up_bytes: int


def work_of(judge: ProcessJudge, sites: Sites, steps: int = 0) -> Work:
    """`steps` are those that a probe counted. Without enough of them, the rounds are estimated from the allocations."""
    stacks, ledger = judge.stacks, judge.stacks.evidence.ledger
    births = stacks.history.births().sum(axis=1)
    active = [stack for (stack, _), count in zip(stacks.keys, births, strict=True) if count]
    return Work(
        stacks.clock.span_ns,
        int(births.sum()),
        steps if steps >= LEAST_RISES else round(stacks.history.rounds() * ledger.scale),
        bool(np.isin(sites.phases[active], (Phase.BACKWARD, Phase.OPTIMIZER)).any()),
        None if ledger.closed else judge.swing(),
        len({sites.of_stack[stacks.keys[row][0]] for row in stacks.caches.full()}),
        round(judge.early_growth()),
    )


def _busiest(work: Iterable[Work]) -> Work:
    return max(work, key=lambda each: each.allocations, default=Work(0, 0, 0, False, None, 0, 0))


class Findings:
    """`heap_work` is the work since the heap began to be followed, if that was later than the start."""

    def __init__(self, found: list[Leak], work: list[Work], min_growth: int, heap_work: Sequence[Work] = ()) -> None:
        self.min_growth = min_growth
        self.unseen_allocator: str | None = None  # With one, there is no all-clear.
        self.host_doubt: HostDoubt | None = None  # A live watch sets this. A trace has a verdict on its host memory.
        self.work, self._heap_work = _busiest(work), _busiest(heap_work or work)
        self.warm_up_bytes = sum(each.warm_up_bytes for each in work)
        self.growing = [each for each in found if each.trend is Trend.GROWING]  # However slowly.
        self.sites = [each for each in found if each.trend in _LISTED and each.cost >= min_growth]
        self.leaks = [each for each in self.sites if each.trend is Trend.GROWING]
        listed = {(each.site, device) for each in self.sites for device in each.devices}
        self.suspects = [each for each in found if (each.site, each.device) not in listed and self._is_suspect(each)]

    def work_during(self, leaks: Iterable[Leak]) -> Work:
        """Returns the work over which the growth of some lines was measured."""
        return self.work if any(each.is_of_tensors for each in leaks) else self._heap_work

    def _is_suspect(self, leak: Leak) -> bool:
        # Every job's logs and caches of names grow a little.
        if not leak.is_of_tensors and 2 * leak.cost < min(self.min_growth, DEFAULT_MIN_GROWTH):
            return False
        if leak.trend is Trend.GROWING:
            return leak.cost_per_second * _PATIENCE_SECONDS >= min(self.min_growth, DEFAULT_MIN_GROWTH)
        return leak.trend.answer is Answer.UNDECIDED and leak.cost >= max(self.min_growth, DEFAULT_MIN_GROWTH)

    @property
    def doubts(self) -> list[Leak]:
        return [each for each in self.sites if each.trend is Trend.PAUSED] + self.suspects

    @property
    def answer(self) -> Answer:
        if self.leaks:
            return Answer.LEAK
        is_unsure = self.unseen_allocator or self.host_doubt or self.doubts or self.work.rounds < LEAST_RISES
        return Answer.UNDECIDED if is_unsure else Answer.NO_LEAK

    @property
    def needed_ns(self) -> int:
        """Estimates how long a recording must be to settle what is undecided."""
        if self.doubts and (worst := self.doubts[0]).trend is Trend.GROWING:
            return round(1.5e9 * self.min_growth / worst.cost_per_second)
        seen = self.doubts[0].rises if self.doubts else self.work.rounds
        return round(self.work.span_ns * max(LONGER, 2 * LEAST_RISES / seen if seen else 0))
