"""Keeps a running account of live processes, for `top` and for the agent's metrics."""

from collections import Counter, defaultdict, deque
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from tracer.analysis.attribution.sites import Sites
from tracer.analysis.leaks.answer import DEFAULT_MIN_GROWTH, Findings, HostDoubt, work_of
from tracer.analysis.leaks.evidence import Evidence
from tracer.analysis.leaks.gathering import share_out
from tracer.analysis.leaks.heap import grows_unexplained
from tracer.analysis.leaks.history import History
from tracer.analysis.leaks.leak import Leak, LeakKind, by_site
from tracer.analysis.leaks.sites import ProcessJudge, stacks_of
from tracer.analysis.replay.batch import Amounts
from tracer.analysis.replay.grouping import Key, Tally
from tracer.analysis.replay.nesting import Nesting, can_nest, is_backing, is_covered_again, is_kept
from tracer.analysis.replay.sharing import distinct_blocks
from tracer.model.codes import CacheCall, Domain, Gauge
from tracer.model.definitions import ENOUGH_SCANS, Definitions, Process
from tracer.model.devices import CPU, common_numbers
from tracer.model.lifetimes import LiveRows
from tracer.model.schema import ALLOCATION
from tracer.model.tables import Chunk, Table, estimated_bytes, join, where

_SNAPSHOTS_IN_A_RATE = 6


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
    findings: dict[Job, Findings] = field(default_factory=dict)
    pinned: Counter[Job] = field(default_factory=Counter)
    with_heap: set[Job] = field(default_factory=set)  # Those whose heaps are followed.
    unexplained: set[int] = field(default_factory=set)  # The other processes, if more grows in them than tensors.
    # By the job and its own number for a GPU: the last readings, the retries so far, and its common number.
    gpu_gauges: dict[tuple[Job, int], Counter[Gauge]] = field(default_factory=lambda: defaultdict(Counter))
    retries: Counter[tuple[Job, int]] = field(default_factory=Counter)
    common_devices: dict[tuple[Job, int], int] = field(default_factory=dict)


def _add_blocks(tally: Tally, rows: Table) -> None:
    amounts = Amounts.live(rows)
    tally.add([rows["process"], rows["stack"], rows["device"]], bytes=amounts.bytes, count=np.round(amounts.counts))


class Watch:
    def __init__(self, definitions: Definitions, history_seconds: float) -> None:
        self._definitions = definitions
        self._history_ns = round(history_seconds * 1e9)
        self._live, self._now_ns = LiveRows(), 0
        self._evidence: dict[int, Evidence] = {}
        self._nesting = Nesting() if can_nest(definitions.recording) else None
        self._sites, self._revisions = Sites(definitions), 0
        self._flows = Tally("bytes", "count")
        self._gpu_gauges: dict[int, dict[tuple[int, Gauge], int]] = defaultdict(dict)  # By process.
        self._retries: dict[int, Counter[int]] = defaultdict(Counter)
        # What processes that have ended allocated, so that totals never fall while their job goes on.
        self._earlier: dict[StackKey, Level] = defaultdict(Level)
        self._allocated: deque[tuple[int, dict[StackKey, int]]] = deque(maxlen=_SNAPSHOTS_IN_A_RATE)

    def add(self, chunk: Chunk) -> None:
        born, endings = chunk["allocations"], chunk["endings"]
        born = born if chunk.census is None else join([born, chunk.census], ALLOCATION)
        born = where(born, ~is_backing(born))
        self._note_gpus(chunk)
        if self._nesting:
            born, endings = self._nesting.with_holes(born, endings)
        self._now_ns = chunk.end_ns
        for number, process in self._definitions.processes.items():
            if number not in self._evidence and process.attached_ns:
                history = History(process.attached_ns - 1, chunk.end_ns, self._history_ns)
                self._evidence[number] = Evidence(history, process.gap_start_ns is not None)
        for evidence in self._evidence.values():
            evidence.history.advance(chunk.end_ns)
        share_out(self._evidence, chunk, self._live.advance(born, endings))
        born = where(born, (born["census"] == 0) & ~is_covered_again(born) & ~is_kept(born))
        _add_blocks(self._flows, born)
        if chunk.ended:
            self._retire(set(chunk.ended))

    def _note_gpus(self, chunk: Chunk) -> None:
        gauges, calls = chunk["gauges"], chunk["cache_calls"]
        for _, value, number, device, gauge in where(gauges, gauges["device"] != CPU).tolist():
            self._gpu_gauges[number][device, Gauge(gauge)] = value
        for number, device in where(calls, calls["call"] == CacheCall.RETRY)[["process", "device"]].tolist():
            self._retries[number][device] += 1

    def _add_gpus(self, snapshot: Snapshot, jobs: dict[int, Job]) -> None:
        for (number, device), common in common_numbers(self._definitions.processes).items():
            snapshot.common_devices[jobs[number], device] = common
            snapshot.retries[jobs[number], device] += self._retries[number][device]
        for number, job in jobs.items():
            for (device, gauge), value in self._gpu_gauges.get(number, {}).items():
                snapshot.gpu_gauges[job, device][gauge] += value

    def _flow(self, key: Key, sums: dict[str, int]) -> tuple[StackKey, Level]:
        (number, stack, device), evidence = key, self._evidence.get(key[0])
        scale = evidence.ledger.scale if evidence else 1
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
            for state in (self._evidence, self._gpu_gauges, self._retries):
                state.pop(number, None)

    def _current_sites(self) -> Sites:
        """Native frames get their names later than their stacks."""
        definitions = self._definitions
        if len(self._sites.of_stack) < len(definitions.stacks) or self._revisions < len(definitions.revised_frames):
            self._sites, self._revisions = Sites(definitions), len(definitions.revised_frames)
        return self._sites

    def _host_doubt(self, process: Process, judge: ProcessJudge, found: list[Leak]) -> HostDoubt | None:
        if judge.stacks.clock.span_ns > self._history_ns / 4 and grows_unexplained(judge.stacks, found):
            return HostDoubt.NO_LINE if process.has_heap else HostDoubt.NOT_FOLLOWED
        # Later, the kernel's count tells whether there is growth that the scans have missed.
        is_early = process.has_heap and process.python and process.heap_scans < ENOUGH_SCANS
        return HostDoubt.FEW_SCANS if is_early and judge.stacks.clock.span_ns < self._history_ns / 2 else None

    def _judge(self, snapshot: Snapshot, jobs: dict[int, Job]) -> Table:
        """Adds each job's findings to the snapshot, and returns all that is live as far as is known."""
        live, estimates, leaks, work = self._live.rows(), [], defaultdict[Job, list[Leak]](list), defaultdict(list)
        doubts: dict[Job, HostDoubt] = {}
        for number, job in jobs.items():
            own = where(live, live["process"] == number)
            if evidence := self._evidence.get(number):
                judge = ProcessJudge(stacks_of(evidence, own), snapshot.sites, job.pid)
                leaks[job] += (found := judge.leaks())
                if (process := self._definitions.processes[number]).has_heap:
                    snapshot.with_heap.add(job)
                if doubt := self._host_doubt(process, judge, found):
                    doubts[job] = doubt
                if doubt is HostDoubt.NOT_FOLLOWED:
                    snapshot.unexplained.add(number)
                work[job].append(work_of(judge, snapshot.sites))
                own = judge.estimate(own)
            snapshot.pinned[job] += int(estimated_bytes(where(own, own["domain"] == Domain.PINNED)).sum())
            estimates.append(own)
        snapshot.findings = {job: Findings(by_site(leaks[job]), work[job], DEFAULT_MIN_GROWTH) for job in work}
        for job, doubt in doubts.items():
            snapshot.findings[job].host_doubt = doubt
        for number, job in jobs.items():
            if job in snapshot.findings and (unseen := self._definitions.processes[number].unseen_allocator):
                snapshot.findings[job].unseen_allocator = unseen
        return distinct_blocks(join(estimates, ALLOCATION))

    def snapshot(self) -> Snapshot:
        snapshot, levels = Snapshot(self._now_ns, self._current_sites()), defaultdict[StackKey, Level](Level)
        jobs = {number: Job.of(process) for number, process in self._definitions.processes.items()}
        _add_blocks(tally := Tally("bytes", "count"), self._judge(snapshot, jobs))
        for (number, stack, device), sums in tally.items():
            levels[StackKey(jobs[number], stack, device)].add(Level(sums["bytes"], sums["count"]))
        for place, level in (*self._earlier.items(), *(self._flow(*item) for item in self._flows.items())):
            levels[place].add(level)
        for job, findings in snapshot.findings.items():
            for leak in (each for each in findings.growing if each.kind is not LeakKind.FREED_LATE):
                for stack, rate in leak.rates_by_stack().items():
                    levels[StackKey(job, stack, leak.device)].growth += rate
        snapshot.levels = dict(levels)
        for number, evidence in self._evidence.items():
            job, ledger = jobs[number], evidence.ledger
            snapshot.resident[job] += evidence.footprint.resident
            if ledger.start_ns:
                overhead = ledger.cost_ns / max(1, self._now_ns - ledger.start_ns - ledger.cost_ns)
                snapshot.overhead[job] = max(snapshot.overhead.get(job, 0), overhead)
                snapshot.coverage[job] = min(snapshot.coverage.get(job, 1), 1 / ledger.scale)
        self._add_allocation_rates(snapshot)
        self._add_gpus(snapshot, jobs)
        return snapshot

    def _add_allocation_rates(self, snapshot: Snapshot) -> None:
        if self._allocated:
            then_ns, allocated = self._allocated[0]
            for place, level in snapshot.levels.items():
                more = max(0, level.allocated_bytes - allocated.get(place, 0))
                level.allocation_rate = 1e9 * more / max(1, snapshot.time_ns - then_ns)
        totals = {place: level.allocated_bytes for place, level in snapshot.levels.items()}
        self._allocated.append((snapshot.time_ns, totals))
