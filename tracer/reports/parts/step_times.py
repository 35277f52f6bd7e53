"""Renders the steps of a wall-clock recording: the parts of each, and what was different in the slow ones."""

from collections.abc import Iterator

import numpy as np

from tracer.analysis.memory.stack_sums import sample_period_ns
from tracer.analysis.replay.view import View
from tracer.analysis.time.activities import Activity
from tracer.analysis.time.step_times import SlowStep, Steps
from tracer.reports.parts import text
from tracer.reports.parts.processes import who_text
from tracer.reports.parts.shared import Json, site_json, site_text
from tracer.reports.parts.wall import ACTIVITY_TITLES, ACTIVITY_WORDS, split_json

_SLOW_SHOWN = 5


class StepTimesPart:
    def __init__(self, view: View, steps: Steps, limit: int) -> None:
        self._view, self._steps, self._limit = view, steps, limit
        self._process = view.processes[steps.thread.process]

    def _slow_json(self, slow: SlowStep) -> Json:
        facts = {"step": slow.step + 1, "wall_ns": int(self._steps.times[slow.step])}
        return facts | {"part": slow.activity.label, "excess_ns": slow.excess_ns} | site_json(self._view, slow.stack)

    def json(self) -> Json:
        edges = self._steps.edges.tolist()
        rows = [
            {"start_ns": start, "end_ns": end, "split": split_json(dict(zip(Activity, split, strict=True)))}
            for start, end, split in zip(edges, edges[1:], self._steps.splits.tolist(), strict=False)
        ]
        who = {"pid": self._process.pid, "rank": self._process.rank, "tid": self._steps.thread.tid}
        return who | {"steps": rows, "slow_steps": list(map(self._slow_json, self._steps.slow))}

    def _slow_lines(self) -> Iterator[str]:
        slow, times = self._steps.slow, self._steps.times
        if slow:
            yield from ("", "The slowest, and what was different in them:")
        for step, activity, excess_ns, stack in slow[:_SLOW_SHOWN]:
            place = f", at {site_text(self._view.sites, stack)}" if self._view.sites.frame(stack) else ""
            more = f"{text.duration(excess_ns)} more {ACTIVITY_WORDS[activity]}{place}"
            yield f"  step {step + 1:,} took {text.duration(int(times[step]))}: {more}"

    def lines(self) -> Iterator[str]:
        steps, times = self._steps, self._steps.times
        slowest = f"slowest {text.duration(int(times.max()))} (step {times.argmax() + 1:,})"
        yield f"{text.counted(len(times), 'step')} of {who_text([self._process])}"
        yield f"Median {text.duration(float(np.median(times)))}, {slowest}"
        yield from self._slow_lines()
        shown = [each for each in Activity if steps.splits[:, each].sum() >= 0.0005 * times.sum()]
        rows = [["mean", "", *map(text.duration, (times.mean(), *steps.splits[:, shown].mean(0)))]]
        for at in range(min(len(times), self._limit)):
            parts = [text.duration(part) if part else "-" for part in steps.splits[at, shown].tolist()]
            start = text.duration(int(steps.edges[at]) - self._view.trace.start_ns)
            rows.append([f"{at + 1:,}", start, text.duration(int(times[at])), *parts])
        titles = ["Step", "Start", "Time", *(ACTIVITY_TITLES[each] for each in shown)]
        period = text.duration(sample_period_ns(self._view))
        yield from (
            "",
            f"# Waits are measured. Time on a core is split by a sample in each {period}, so it is an estimate",
        )
        yield from (*text.wide_table(titles, rows, len(titles)), *text.more(len(times) - self._limit))
