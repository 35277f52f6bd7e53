"""Finds blocks that pile up for a long time and are then freed all at once, as the cyclic collector frees them."""

from dataclasses import dataclass

import numpy as np

from tracer.analysis.attribution.sites import Phase
from tracer.analysis.replay.view import View
from tracer.model.codes import State
from tracer.model.tables import Table, estimated_bytes, where

_LEAST_BLOCKS = 16
_LEAST_PILING_NS = 500_000_000
_LONGEST_PAUSE_NS = 20_000_000
# Backward frees what forward saved in about the time that forward took. A burst is far quicker.
_SUDDENNESS = 10


@dataclass(frozen=True)
class Burst:
    process: int
    stack: int
    device: int
    bytes: int
    piling_ns: int
    end_ns: int


def find_bursts(view: View, ended: Table) -> list[Burst]:
    rows = where(ended, (ended["state"] == State.FREED) & (ended["end_ns"] - ended["alloc_ns"] > _LONGEST_PAUSE_NS))
    if len(rows) < _LEAST_BLOCKS:
        return []
    rows = rows.take(np.lexsort([rows[name] for name in ("end_ns", "device", "stack", "process")]))
    apart = np.diff(rows["end_ns"]) > _LONGEST_PAUSE_NS
    for name in ("device", "stack", "process"):
        apart |= rows[name][1:] != rows[name][:-1]
    edges = np.concatenate(([0], np.flatnonzero(apart) + 1, [len(rows)]))
    bursts = []
    for at in np.flatnonzero(np.diff(edges) >= _LEAST_BLOCKS).tolist():
        burst = rows[edges[at] : edges[at + 1]]
        piling_ns, first = int(np.ptp(burst["alloc_ns"])), burst[0]
        sudden = piling_ns >= max(_LEAST_PILING_NS, _SUDDENNESS * int(np.ptp(burst["end_ns"])))
        # zero_grad frees a slow step's gradients in just this way.
        if sudden and view.sites.phases[first["stack"]] != Phase.BACKWARD:
            process, stack, device, end_ns = first[["process", "stack", "device", "end_ns"]].item()
            bursts.append(Burst(process, stack, device, int(estimated_bytes(burst).sum()), piling_ns, end_ns))
    return bursts
