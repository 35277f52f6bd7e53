"""Leaks in a process that was seen only in windows."""

from collections import Counter, defaultdict
from collections.abc import Iterator

import numpy as np

from tracer.analysis.leaks.exact import Kind, Leak, working_windows
from tracer.analysis.leaks.ledger import Ledger, margin_of
from tracer.analysis.replay.grouping import group
from tracer.analysis.replay.view import View
from tracer.model.codes import State
from tracer.model.schema import ALLOCATION, LAYOUTS, OPEN
from tracer.model.tables import Chunk, Table, empty, estimated_bytes, where

_TABLES = frozenset({"allocations", "endings", "windows", "reuses", "gauges"})
_LEAST_LEVELS = 5


def ledger_until(view: View, time_ns: int) -> Ledger:
    """Blocks that were live when their process ended stay in it."""
    # A program frees everything on its way out, after its last allocation.
    last_ns = min(time_ns, max((process.last_allocation_ns or 0 for process in view.processes.values()), default=0))
    ledger = Ledger()
    for chunk in view.chunks(_TABLES):
        if chunk.start_ns > time_ns:
            break
        born, endings = view.select(chunk["allocations"]).copy(), chunk["endings"]
        born = where(
            born, (born["alloc_ns"] <= time_ns) & ((born["alloc_ns"] >= view.start_ns) | (born["census"] != 0))
        )
        born["end_ns"][(born["end_ns"] > time_ns) | (born["state"] == State.LIVE)] = OPEN
        endings = where(endings, (endings["end_ns"] <= time_ns) & (endings["state"] != State.LIVE))
        windows = view.within(chunk["windows"], "end_ns")
        parts = {
            "allocations": born,
            "endings": endings,
            "windows": windows,
            "gauges": view.within(chunk["gauges"], "read_ns"),
            "reuses": chunk["reuses"] if chunk.end_ns <= last_ns else empty(LAYOUTS["reuses"]),
        }
        ledger.add(Chunk(chunk.start_ns, min(chunk.end_ns, time_ns), chunk.tables | parts))
    return ledger


def _piles(view: View, ledger: Ledger, kept: Table) -> Iterator[tuple[int, Leak]]:
    keys, codes = group([kept["process"], view.sites.of_stack[kept["stack"]], kept["device"]])
    for code, (number, site, device) in enumerate(keys):
        rows, coverage = where(kept, codes == code), view.coverage[number]
        sizes = estimated_bytes(rows)
        leak = Leak(Kind.NEVER_FREED, device, int(sizes.sum()), round(float(rows["weight"].sum())))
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
            leak = Leak(Kind.GROWING_BUFFER, device, int(sizes[-1]), 1, pids=[view.processes[number].pid])
            leak.bytes_per_second = 1e9 * float(sizes[-1] - sizes[0]) / max(1, int(times[-1] - times[0]))
            leak.bytes_by_stack[stack] = int(sizes[-1] - sizes[0])
            yield int(view.sites.of_stack[stack]), leak


def find_windowed_leaks(view: View, min_growth: int) -> tuple[list[Leak], Table]:
    """With the blocks that stand for all that was kept."""
    if not view.has_gaps:
        return [], empty(ALLOCATION)
    ends = [window.end_ns for window in working_windows(view).values()]
    ledger = ledger_until(view, max(ends, default=view.end_ns))
    kept = ledger.kept(view.sites.of_stack)
    found: dict[tuple[int, int], list[Leak]] = defaultdict(list)
    for site, leak in (*_growing_buffers(view, ledger), *_piles(view, ledger, kept)):
        if leak.kind is Kind.GROWING_BUFFER or not any(leak.pids == each.pids for each in found[site, leak.device]):
            found[site, leak.device].append(leak)
    for first, *others in found.values():
        for other in others:
            first.absorb(other)
    return [first for first, *_ in found.values() if first.bytes_by_stack.total() >= min_growth], kept
