"""Judges the sites of a process that was seen only in windows."""

from collections import Counter
from collections.abc import Iterator

import numpy as np

from tracer.analysis.leaks.leak import Leak, LeakKind, merged
from tracer.analysis.leaks.ledger import Ledger, margin_of
from tracer.analysis.replay.batch import Batch
from tracer.analysis.replay.grouping import group
from tracer.analysis.replay.scan import LiveAt
from tracer.analysis.replay.view import View
from tracer.model.codes import State
from tracer.model.schema import ALLOCATION, BLOCKS
from tracer.model.tables import Chunk, Table, estimated_bytes, join, where

_LEAST_LEVELS = 5


class LedgerUntil(LiveAt):
    """Keeps a ledger up to a moment. Blocks that were live when their process ended stay in it."""

    tables = (*BLOCKS, "windows", "reuses", "gauges")

    def __init__(self, view: View, time_ns: int) -> None:
        super().__init__(view, time_ns)
        self.ledger = Ledger()
        self._left_at_exit: list[Table] = []
        # A program frees everything on its way out, after its last allocation.
        self._last_ns = min(time_ns, max((each.last_allocation_ns or 0 for each in view.processes.values()), default=0))

    def _in_range(self, rows: Table) -> Table:
        return where(rows, (rows["alloc_ns"] >= self.view.start_ns) | (rows["census"] != 0))

    def add(self, batch: Batch) -> None:
        super().add(batch)
        if (chunk := batch.chunk).start_ns <= self.time_ns:
            ended = self._in_range(where(batch.ended, batch.ended["end_ns"] <= self.time_ns))
            self._left_at_exit.append(where(ended, ended["state"] == State.LIVE))
            tables = {name: self.view.within(chunk, name) for name in ("windows", "gauges")}
            if chunk.end_ns <= self._last_ns:
                tables["reuses"] = chunk["reuses"]
            seen = Chunk(chunk.start_ns, min(chunk.end_ns, self.time_ns), tables)
            self.ledger.add(seen, where(ended, ended["state"] != State.LIVE))

    def _seen_live(self) -> Table:
        return join([self._in_range(super().live()), *self._left_at_exit], ALLOCATION)

    def kept(self) -> Table:
        return self.ledger.kept(self._seen_live(), self.view.sites.of_stack)

    def live(self) -> Table:
        return self.ledger.estimate(self._seen_live(), self.view.sites.of_stack)


def _piles(view: View, ledger: Ledger, kept: Table) -> Iterator[tuple[int, Leak]]:
    keys, codes = group([kept["process"], view.sites.of_stack[kept["stack"]], kept["device"]])
    for code, (number, site, device) in enumerate(keys):
        rows, coverage = where(kept, codes == code), view.coverage[number]
        sizes = estimated_bytes(rows)
        leak = Leak(LeakKind.NEVER_FREED, device, int(sizes.sum()), round(float(rows["weight"].sum())))
        leak.bytes_per_second = 1e9 * leak.live_bytes / max(1, ledger.now_ns - coverage.start_ns)
        leak.pids = [view.processes[number].pid]
        leak.bytes_by_stack = Counter(dict(enumerate(np.bincount(rows["stack"], sizes).astype(int).tolist())))
        leak.margin = margin_of(sizes)
        yield site, leak


def _growing_buffers(view: View, ledger: Ledger) -> Iterator[tuple[int, Leak]]:
    """Each block is freed, and at the end of each window the site has more than at the one before."""
    for (number, stack, device), levels in ledger.closing_levels.items():
        times, sizes = np.array(levels).T
        if len(levels) >= _LEAST_LEVELS and (np.diff(sizes) > 0).mean() >= 0.9 and number in view.processes:
            leak = Leak(LeakKind.GROWING_BUFFER, device, int(sizes[-1]), 1, pids=[view.processes[number].pid])
            leak.bytes_per_second = 1e9 * float(sizes[-1] - sizes[0]) / max(1, int(times[-1] - times[0]))
            leak.bytes_by_stack[stack] = int(sizes[-1] - sizes[0])
            yield int(view.sites.of_stack[stack]), leak


def judge_windowed(view: View, ledger: Ledger, kept: Table, min_growth: int) -> list[Leak]:
    """Judges the processes that have gaps. A site's pile does not count where it is a growing buffer."""
    found = [((site, leak.device), leak) for site, leak in _growing_buffers(view, ledger)]
    for site, leak in _piles(view, ledger, kept):
        if not any(key == (site, leak.device) and leak.pids == other.pids for key, other in found):
            found.append(((site, leak.device), leak))
    return [leak for leak in merged(found).values() if leak.bytes_by_stack.total() >= min_growth]
