"""Measures the time and memory of `report`, `leaks` and `peak` on long traces. An event is an allocation or a free."""

import time

import numpy as np
from benchmarks.usage import measured

from tracer.capture.collector import BATCH_EVENTS
from tracer.model.codes import Gauge, State
from tracer.model.definitions import Definitions, Frame, Origin, Process, Recording, Stack
from tracer.model.lifetimes import reopen
from tracer.model.schema import ALLOCATION, ENDING, GAUGE, OPEN
from tracer.model.tables import Chunk, empty, join, where
from tracer.store.output import Output
from tracer.store.writer import Writer

SIZES = (10_000_000, 100_000_000)
START_NS = 10**13
# A step is shaped like that of the transformer workload, and the recorder's chunks are as full as they get.
STEP_BLOCKS, STACKS, LINES, NATIVE_FRAMES = 950, 1500, 120, 2000
LEAKING_LINE = LINES + 1


def _definitions(chance):
    made = Definitions(Recording(START_NS, time.time(), "bench", root_pid=1000, native=True, stopped_by="duration"))
    made.processes[1] = Process(1000, 1, "python train.py", "3.11", START_NS, first_allocation_ns=START_NS)
    made.frames += [Frame("step", "train.py", line + 1, Origin.USER, "x = f(x)") for line in range(LEAKING_LINE)]
    made.frames += [
        Frame(f"at::native::kernel_{n}", None, None, Origin.NATIVE, library="libtorch_cpu.so", address=n * 64)
        for n in range(NATIVE_FRAMES)
    ]
    for line in [*(number % LINES for number in range(STACKS)), LEAKING_LINE - 1]:
        native = (LEAKING_LINE + chance.integers(NATIVE_FRAMES, size=45)).tolist()
        made.stacks.append(Stack((*native[:25], line, *native[25:]), (f"aten::op{chance.integers(60)}", "aten::empty")))
    return made


class _Loop:
    """Most blocks are temporaries, a third last until backward, gradients last a step, and one a step leaks."""

    def __init__(self, chance):
        self._chance = chance
        self._step = step = np.zeros(STEP_BLOCKS, ALLOCATION)
        step["stack"] = chance.choice(STACKS, STEP_BLOCKS, replace=False) + 1
        step["stack"][-1] = STACKS + 1
        step["bytes"] = chance.choice([4, 8, 1024, 4096, 1 << 18, 1 << 19, 1 << 21], STEP_BLOCKS)
        step["process"], step["tid"], step["weight"], step["state"] = 1, 1000, 1, State.FREED
        self._pauses = chance.lognormal(9.5, 1, STEP_BLOCKS) + 1000
        kinds = chance.choice(3, STEP_BLOCKS, p=[0.6, 0.33, 0.07])
        lives = [chance.uniform(1e3, 6e4, STEP_BLOCKS), chance.uniform(0.1, 0.6, STEP_BLOCKS) * self._pauses.sum()]
        self._lives = np.choose(kinds, [*lives, self._pauses.sum()])
        self._addresses = 0x55D000000000 + 64 * chance.integers(1 << 24, size=4096)

    def blocks(self, first, count, after_ns):
        at, jitter = np.arange(first, first + count) % STEP_BLOCKS, self._chance.uniform(0.8, 1.2, (2, count))
        rows = self._step.take(at)
        rows["id"], rows["address"] = np.arange(count) + first + 1, self._chance.choice(self._addresses, count)
        rows["alloc_ns"] = after_ns + np.cumsum(self._pauses[at] * jitter[0]).astype(np.int64)
        rows["end_ns"] = rows["alloc_ns"] + (self._lives[at] * jitter[1]).astype(np.int64)
        leaked = at == STEP_BLOCKS - 1
        rows["end_ns"][leaked], rows["state"][leaked], rows["bytes"][leaked] = OPEN, State.LIVE, 1 << 16
        return rows


def _gauges(time_ns, live):
    rows = np.zeros(3, GAUGE)
    rows["read_ns"], rows["process"], rows["gauge"] = time_ns, 1, [Gauge.ANONYMOUS, Gauge.FILE, Gauge.HEAP_FREE]
    rows["value"] = [(300 << 20) + live["bytes"].sum(), 200 << 20, 1 << 20]
    return rows


def write_trace(path, events):
    chance = np.random.default_rng(0)
    definitions, loop, output = _definitions(chance), _Loop(chance), Output(str(path))
    live, pending, time_ns = empty(ALLOCATION), empty(ENDING), START_NS
    writer = Writer(output, definitions, lambda: {"allocations": live})
    for first in range(0, events // 2, BATCH_EVENTS // 2):
        born = loop.blocks(first, min(BATCH_EVENTS, events - 2 * first) // 2, time_ns)
        chunk = Chunk(time_ns, int(born["alloc_ns"][-1]) + 1)
        time_ns = chunk.end_ns
        due = pending["end_ns"] <= time_ns
        endings = pending[due]
        pending = join([pending[~due], reopen(born, time_ns)], ENDING)
        live = join([where(live, ~np.isin(live["id"], endings["id"])), where(born, born["end_ns"] == OPEN)], ALLOCATION)
        chunk.tables = {"allocations": born, "endings": endings, "gauges": _gauges(time_ns, live)}
        writer.write(chunk)
    writer.close()
    output.close()


def run(folder, sizes=SIZES):
    for events in sizes:
        path = folder / "reports.data"
        write_trace(path, events)
        print(f"\n{events:,} events in {path.stat().st_size / 1e6:,.0f} MB")
        answers = {}
        for command in ("report", "leaks", "peak"):
            answers[command], seconds, cpu, rss = measured(command, "-i", path)
            print(f"{command:>8}: {seconds:5.1f} s, {cpu:5.1f} s of CPU, {rss / 1e6:,.0f} MB", flush=True)
        # A quick answer counts only if it is right.
        assert sum(row["count"] for row in answers["report"]["rows"]) == events // 2
        assert [site["line"] for site in answers["leaks"]["sites"]] == [LEAKING_LINE]
        assert sum(site["bytes"] for site in answers["peak"]["sites"]) == answers["peak"]["bytes"]
        path.unlink()
