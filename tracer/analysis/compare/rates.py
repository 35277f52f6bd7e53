"""What a program does in one step, or in one second: the figures that `diff` compares."""

import dataclasses
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tracer.analysis.memory.peak import find_peak, live_at
from tracer.analysis.memory.usage import find_op_times
from tracer.analysis.replay.grouping import group
from tracer.analysis.replay.timeline import SharedOnce, distinct_blocks
from tracer.analysis.replay.view import Replay, View
from tracer.analysis.time.steps import find_loops
from tracer.model.codes import State
from tracer.model.tables import Table, estimated_bytes, where

MEASURES = ("allocated", "count", "growth", "peak", "time")


class Stretch(NamedTuple):
    """Of one recording, and how many steps or seconds that is."""

    view: View
    units: float


@dataclass
class Rates:
    """The peak is of the whole range. All else is for one unit, and added up over recordings."""

    view: View
    units: float
    by_stack: dict[int, dict[str, float]] = field(default_factory=lambda: defaultdict(lambda: defaultdict(float)))
    op_ns: dict[str, float] = field(default_factory=lambda: defaultdict(float))  # Self time.
    op_calls: dict[str, float] = field(default_factory=lambda: defaultdict(float))
    unit_ns: float = 0.0
    peak_device: int | None = None


def measures_of(view: View) -> tuple[str, ...]:
    """Windows show what is allocated, but not what is live between them."""
    if view.has_gaps:
        return "allocated", "count"
    return tuple(measure for measure in MEASURES if measure != "time" or view.definitions.recording.ops)


def _recordings(view: View) -> list[View]:
    return [each for each in view.parts() if each.end_ns > each.start_ns]


def in_seconds(view: View) -> list[Stretch]:
    return [Stretch(each, (each.end_ns - each.start_ns) / 1e9) for each in _recordings(view)]


def in_steps(view: View) -> list[Stretch]:
    """The whole steps of each recording's main loop. Empty unless every recording that allocates has one."""
    stretches = []
    for each in _recordings(view):
        if loops := find_loops(each):
            # The first step also makes the optimizer's state and fills caches, which would count against a short run.
            steps = loops[0].steps[1:] if len(loops[0].steps) > 2 else loops[0].steps
            since_ns, until_ns = int(steps["start_ns"][0]), int(steps["end_ns"][-1]) - 1
            whole = View(each.trace, dataclasses.replace(each.selection, since_ns=since_ns, until_ns=until_ns))
            stretches.append(Stretch(whole, len(steps)))
        elif any(len(each.made_in_range(rows)) for rows in each.rows("allocations", "alloc_ns")):
            return []
    return stretches


def _add(rates: Rates, rows: Table, **amounts: NDArray[np.number]) -> None:
    stacks, codes = group([rows["stack"]])
    for measure, values in amounts.items():
        for (stack,), total in zip(stacks, np.bincount(codes, values).tolist(), strict=True):
            rates.by_stack[stack][measure] += total


def _add_flows(rates: Rates, stretch: Stretch) -> None:
    view, once = stretch.view, SharedOnce()
    for step in Replay(view):
        born = where(step.born, once.is_first(step.born) & (step.born["census"] == 0))
        weights = view.flow_weights(born)
        _add(rates, born, count=weights, allocated=weights * born["bytes"], growth=weights * born["bytes"])
        # A process that exits gives its memory back, but has freed nothing.
        gone = where(step.ended, once.is_first(step.ended) & (step.ended["state"] != State.LIVE))
        _add(rates, gone, growth=-view.flow_weights(gone) * gone["bytes"])


def find_rates(view: View, stretches: list[Stretch], measures: Sequence[str]) -> Rates:
    rates = Rates(view, max((stretch.units for stretch in stretches), default=0))
    for stretch in stretches:
        # Whole sums are divided, so that equal steps give exactly equal figures.
        sums = Rates(view, stretch.units)
        _add_flows(sums, stretch)
        for stack, amounts in sums.by_stack.items():
            for measure, amount in amounts.items():
                rates.by_stack[stack][measure] += amount / stretch.units
        for name, _, times in find_op_times(stretch.view) if "time" in measures else ():
            rates.op_ns[name] += times["self_ns"] / stretch.units
            rates.op_calls[name] += times["calls"] / stretch.units
        rates.unit_ns += (stretch.view.end_ns - stretch.view.start_ns) / stretch.units / len(stretches)
    if "peak" in measures and (peak := find_peak(view)).time_ns is not None:
        live = live_at(view, peak.time_ns)
        live = distinct_blocks(where(live, live["device"] == peak.device))
        _add(rates, live, peak=estimated_bytes(live))
        rates.peak_device = peak.device
    return rates
