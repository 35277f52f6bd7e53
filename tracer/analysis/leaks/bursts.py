"""Finds blocks that piled up as garbage until Python's cyclic collector freed them."""

from typing import NamedTuple

import numpy as np

from tracer.model.tables import Table, estimated_bytes

# With fewer blocks, or in less time, the collector keeps up.
_LEAST_BLOCKS = 4
_LEAST_PILING_NS = 500_000_000


class Burst(NamedTuple):
    stack: int
    bytes: int
    piling_ns: int


def find_bursts(collected: Table) -> list[Burst]:
    """Takes the blocks of one site that the collector freed, and returns what each of its runs freed."""
    rows = collected.take(np.argsort(collected["end_ns"]))
    # A pile ends where all that is left was made after the last free.
    earliest_left_ns = np.minimum.accumulate(rows["alloc_ns"][::-1])[::-1]
    runs = np.split(rows, np.flatnonzero(earliest_left_ns[1:] > rows["end_ns"][:-1]) + 1)
    bursts = []
    for run in runs:
        # Young garbage may go in many runs while older garbage waits, so the pile is measured at its highest.
        times, sizes = np.concatenate([run["alloc_ns"], run["end_ns"]]), estimated_bytes(run)
        order = np.argsort(times, kind="stable")
        top_ns = times[order[np.concatenate([sizes, -sizes])[order].cumsum().argmax()]]
        pile = run[(run["alloc_ns"] <= top_ns) & (top_ns < run["end_ns"])]
        if len(pile) >= _LEAST_BLOCKS and (spread_ns := int(np.ptp(pile["alloc_ns"]))) >= _LEAST_PILING_NS:
            piling_ns = spread_ns * len(pile) // (len(pile) - 1)
            bursts.append(Burst(int(np.bincount(pile["stack"]).argmax()), int(estimated_bytes(pile).sum()), piling_ns))
    return bursts
