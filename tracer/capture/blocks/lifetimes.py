"""The live blocks of every process: those traced, those wrapped and those that a census found."""

import numpy as np

from tracer.capture.blocks.pairing import Pairing, with_ends
from tracer.capture.blocks.reuse import Suspects
from tracer.capture.blocks.wrapping import Wrapping, inside_blocks
from tracer.capture.options import Options
from tracer.capture.sources.census import OpeningCensus
from tracer.model.census import Census
from tracer.model.codes import Provider, State
from tracer.model.schema import ALLOCATION, OPEN
from tracer.model.tables import Mask, Table, join, where


class Lifetimes:
    def __init__(self, options: Options) -> None:
        self._pairing = Pairing(options.sample_bytes)
        self._suspects = Suspects()
        self._wrapping = Wrapping()
        self.census = OpeningCensus(options.budget)
        self.live = self._pairing.live

    def pair(self, events: Table) -> dict[str, Table]:
        is_wrap = events["source"] == Provider.WRAPPED
        paired = self._pair_with_wraps(events, is_wrap) if is_wrap.any() else self._pairing.pair(events)
        self.census.watch(paired["allocations"], paired["older_frees"])
        return paired | {"reuses": self._suspects.reuses(paired["allocations"], paired["older_frees"])}

    def _pair_with_wraps(self, events: Table, is_wrap: Mask) -> dict[str, Table]:
        before = self._pairing.live()
        paired = self._pairing.pair(events[~is_wrap])

        def is_inside(wraps: Table) -> Mask:
            earlier = with_ends(before, paired["endings"])
            return inside_blocks(wraps, join([earlier, paired["allocations"]], ALLOCATION))

        self.census.watch_wraps(events[is_wrap])
        wrapped = self._pairing.pair(self._wrapping.as_blocks(events[is_wrap], is_inside))
        return {name: join([table, wrapped[name]], table.dtype) for name, table in paired.items()}

    def adopt_census(self, process: int, alloc_ns: int, stack: int) -> tuple[Table, Census]:
        rows, census = self.census.take(process)
        wrapped = np.flatnonzero(rows["source"] == Provider.WRAPPED)
        traced = [self._wrapping.covers(process, int(row["address"]), int(row["bytes"])) for row in rows[wrapped]]
        rows = np.delete(rows, wrapped[np.array(traced, bool)])
        rows["alloc_ns"], rows["stack"] = alloc_ns, stack
        self._pairing.adopt(rows)
        self._wrapping.adopt(where(rows, (rows["source"] == Provider.WRAPPED) & (rows["end_ns"] == OPEN)))
        return rows, census

    def close_window(self, process: int, time_ns: int) -> Table:
        live = self._pairing.live(process)
        traced = where(live, live["census"] == 0)
        self._wrapping.forget(process)
        self._suspects.add(process, traced)
        return self._pairing.end_some(traced, time_ns)

    def doubt_some(self, process: int, ids: list[int], time_ns: int) -> Table:
        live = self._pairing.live(process)
        return self._pairing.end_some(where(live, np.isin(live["id"], ids)), time_ns)

    def doubt_all(self, time_ns: int) -> Table:
        self._wrapping.forget(None)
        return self._pairing.end_all(time_ns, State.UNKNOWN)

    def end_process(self, process: int, time_ns: int) -> Table:
        self.census.drop(process)
        self._suspects.forget(process)
        self._wrapping.forget(process)
        return self._pairing.end_all(time_ns, State.LIVE, process)
