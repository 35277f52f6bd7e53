"""Keeps a running account of live processes, for `top` and for the agent's metrics."""

from collections import Counter, defaultdict, deque
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from tracer.analysis.attribution.sites import Sites
from tracer.analysis.leaks.ledger import Ledger
from tracer.analysis.leaks.rolling import judge_rolling
from tracer.analysis.replay.batch import Amounts
from tracer.analysis.replay.grouping import Key, Tally
from tracer.analysis.replay.nesting import Nesting, is_covered_again
from tracer.analysis.replay.sharing import distinct_blocks
from tracer.model.definitions import Definitions, Process
from tracer.model.lifetimes import LiveRows
from tracer.model.schema import ALLOCATION
from tracer.model.tables import Chunk, Table, join, where

_LEAST_SNAPSHOTS = 6
_MOST_SNAPSHOTS = 48


class Job(NamedTuple):
    """A job is a process, or all the workers of one."""

    pid: int
    role: str
    rank: int | None

    @classmethod
    def of(cls, process: Process) -> "Job":
        return cls(process.parent_pid if process.role == "worker" else process.pid, process.role, process.rank)


class StackKey(NamedTuple):
    job: Job
    stack: int
    device: int


@dataclass
class Level:
    live_bytes: int = 0
    live_blocks: int = 0
    growth: float = 0.0  # In bytes a second.
    allocated_bytes: int = 0  # Since the watch began.
    allocations: int = 0
    allocation_rate: float = 0.0  # In bytes a second.

    def add(self, other: "Level") -> None:
        for name, value in vars(other).items():
            setattr(self, name, getattr(self, name) + value)


@dataclass
class Snapshot:
    time_ns: int
    sites: Sites
    levels: dict[StackKey, Level] = field(default_factory=dict)
    resident: Counter[Job] = field(default_factory=Counter)
    coverage: dict[Job, float] = field(default_factory=dict)
    overhead: dict[Job, float] = field(default_factory=dict)


def _add_blocks(tally: Tally, rows: Table) -> None:
    amounts = Amounts.live(rows)
    tally.add([rows["process"], rows["stack"], rows["device"]], bytes=amounts.bytes, count=np.round(amounts.counts))


class Watch:
    def __init__(self, definitions: Definitions, history_seconds: float) -> None:
        self._definitions = definitions
        self._history_ns = history_seconds * 1e9
        self._live, self._ledger = LiveRows(), Ledger()
        self._nesting = Nesting() if definitions.recording.domains else None
        self._sites = Sites(definitions)
        self._flows = Tally("bytes", "count")
        # What processes that have ended allocated, so that totals never fall while their job goes on.
        self._earlier: dict[StackKey, Level] = defaultdict(Level)
        self._history: deque[tuple[int, dict[StackKey, int], dict[StackKey, int]]] = deque()

    def add(self, chunk: Chunk) -> None:
        born, endings = chunk["allocations"], chunk["endings"]
        born = born if chunk.census is None else join([born, chunk.census], ALLOCATION)
        if self._nesting:
            born, endings = self._nesting.with_holes(born, endings)
        self._ledger.add(chunk, self._live.advance(born, endings))
        born = where(born, (born["census"] == 0) & ~is_covered_again(born))
        _add_blocks(self._flows, born)
        if chunk.ended:
            self._retire(set(chunk.ended))

    def _flow(self, key: Key, sums: dict[str, int]) -> tuple[StackKey, Level]:
        (number, stack, device), account = key, self._ledger.accounts.get(key[0])
        scale = account.scale if account else 1
        level = Level(allocated_bytes=round(sums["bytes"] * scale), allocations=round(sums["count"] * scale))
        return StackKey(Job.of(self._definitions.processes[number]), stack, device), level

    def _retire(self, ended: set[int]) -> None:
        flows, self._flows = self._flows, Tally("bytes", "count")
        staying = [(*key, *sums.values()) for key, sums in flows.items() if key[0] not in ended]
        *columns, sizes, counts = np.array(staying, np.int64).reshape(-1, 5).T
        self._flows.add(columns, bytes=sizes, count=counts)
        for place, level in (self._flow(key, sums) for key, sums in flows.items() if key[0] in ended):
            self._earlier[place].add(level)
        running = {each.pid for each in self._definitions.processes.values() if each.end_ns is None}
        for place in [place for place in self._earlier if place.job.pid not in running]:
            del self._earlier[place]
        for number in ended:
            self._ledger.forget(number)

    def snapshot(self) -> Snapshot:
        if len(self._sites.of_stack) < len(self._definitions.stacks):
            self._sites = Sites(self._definitions)
        ledger, levels = self._ledger, defaultdict[StackKey, Level](Level)
        jobs = {number: Job.of(process) for number, process in self._definitions.processes.items()}
        live, tally = distinct_blocks(ledger.estimate(self._live.rows(), self._sites.of_stack)), Tally("bytes", "count")
        _add_blocks(tally, live)
        for (number, stack, device), sums in tally.items():
            levels[StackKey(jobs[number], stack, device)].add(Level(sums["bytes"], sums["count"]))
        for place, level in (*self._earlier.items(), *(self._flow(*item) for item in self._flows.items())):
            levels[place].add(level)
        snapshot = Snapshot(ledger.now_ns, self._sites, dict(levels))
        for number, job in jobs.items():
            snapshot.resident[job] += ledger.footprints.resident.get(number, 0)
            if account := ledger.accounts.get(number):
                overhead = account.cost_ns / max(1, ledger.now_ns - account.start_ns - account.cost_ns)
                snapshot.overhead[job] = max(snapshot.overhead.get(job, 0), overhead)
                snapshot.coverage[job] = min(snapshot.coverage.get(job, 1), 1 / account.scale)
        self._add_rates(snapshot)
        return snapshot

    def _add_rates(self, snapshot: Snapshot) -> None:
        history, levels = self._history, snapshot.levels
        if history:
            then_ns, _, allocated = history[-min(len(history), _LEAST_SNAPSHOTS)]
            for place, level in levels.items():
                more = max(0, level.allocated_bytes - allocated.get(place, 0))
                level.allocation_rate = 1e9 * more / max(1, snapshot.time_ns - then_ns)
        if len(history) < _LEAST_SNAPSHOTS or snapshot.time_ns - history[-1][0] >= self._history_ns / _MOST_SNAPSHOTS:
            live = {place: level.live_bytes for place, level in levels.items() if level.live_bytes}
            history.append((snapshot.time_ns, live, {place: level.allocated_bytes for place, level in levels.items()}))
        while len(history) > _LEAST_SNAPSHOTS and snapshot.time_ns - history[0][0] > self._history_ns:
            history.popleft()
        if len(history) < _LEAST_SNAPSHOTS:
            return
        for place, rate in judge_rolling([(time_ns, live) for time_ns, live, _ in history]).items():
            if place in levels:
                levels[place].growth = rate
