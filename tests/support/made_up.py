"""Traces with every kind of row, for the exports and the tables."""

import contextlib
import io
import itertools
import json

import numpy as np
from harness import output_in_process as command

from tracer.model.codes import Evidence, Gauge, Provider, State
from tracer.model.definitions import Definitions, Frame, Holding, Input, Origin, Process, Recording, Signature, Stack
from tracer.model.schema import ALLOCATION, ENDING, LAYOUTS, OPEN, TIME_COLUMNS
from tracer.model.tables import Chunk, project
from tracer.store.output import Output
from tracer.store.writer import Writer

START, MS = 10**12, 10**6
CUDA_1 = 1 | 1 << 8
STEPS = 40
HOSTILE = "=1+1;\"a\" 'b'\n</script><img src=x onerror=alert(1)>\x1b[31m é漢\udcff 12"
# HOSTILE as reports and line-based exports print it.
ESCAPED = r"""=1+1;"a" 'b'\n</script><img src=x onerror=alert(1)>\x1b[31m é漢\udcff 12"""


def report(name, trace, *arguments):
    return json.loads(command(name, "-i", trace, "--json", *arguments))


def query(trace, sql, *arguments):
    return list(map(json.loads, io.StringIO(command("query", "-i", trace, "--json", *arguments, sql))))


def export(trace, form, path, *arguments):
    command("export", "-i", trace, "--format", form, "-o", path, *arguments)
    return path


def rows_of(name, dicts):
    rows = np.zeros(len(dicts), LAYOUTS[name])
    for row, values in zip(rows, dicts, strict=True):
        for column, value in values.items():
            row[column] = value
    return rows


def write(path, definitions, end_ns, chunks=7, **given):
    """Cuts whole tables, whose rows have their final states, into chunks as a recorder would, and writes them."""
    lifetimes = {
        name: (given.pop(name), endings)
        for name, endings in (("allocations", "endings"), ("tensors", "tensor_endings"))
        if name in given
    }
    now = START

    def as_seen(rows):
        rows = rows.copy()
        later = rows["end_ns"] > now
        rows["end_ns"][later], rows["state"][later] = OPEN, State.LIVE
        return rows

    def live():
        return {n: as_seen(r[(r["alloc_ns"] <= now) & (r["end_ns"] > now)]) for n, (r, _) in lifetimes.items()}

    with contextlib.closing(Output(str(path))) as output:
        writer = Writer(output, definitions, live)
        for before, now in itertools.pairwise(START + (end_ns - START) * n // chunks for n in range(chunks + 1)):
            chunk = Chunk(before, now)
            for name, (rows, endings) in lifetimes.items():
                born, ended = ((rows[column] > before) & (rows[column] <= now) for column in ("alloc_ns", "end_ns"))
                chunk.tables |= {name: as_seen(rows[born]), endings: project(rows[ended & ~born], ENDING)}
            for name, rows in given.items():
                times = rows[TIME_COLUMNS[name]] if name in TIME_COLUMNS else np.full(len(rows), end_ns)
                chunk.tables[name] = rows[(times > before) & (times <= now)]
            writer.write(chunk)
        writer.close()
    return path


def _definitions(name, file, host, **recorded):
    recording = Recording(START, 1.8e9, host, root_pid=100, stopped_by="duration")
    for field, value in ({"ops": True, "cpu_hertz": 100, "holders": True, "tensors": True} | recorded).items():
        setattr(recording, field, value)
    frames = [Frame("<module>", file, 20, Origin.USER), Frame("[before the recording]", None, None, Origin.CENSUS)]
    frames += [Frame(name, file, line, Origin.USER, f"{name}({line})") for line in range(1, 5)]
    stacks = [Stack(), *(Stack((line + 1, 0), (f"{name}_op", "aten::empty")) for line in range(1, 5))]
    stacks += [Stack((1,)), Stack((), (f"{name}_op",)), Stack((), (f"{name}_op", "aten::empty"))]
    made = Definitions(recording, frames, stacks, threads={(1, 100): name}, names=[None, f"{name}.weight"])
    made.processes[1] = Process(100, 1, name, "3.11", START, rank=3, first_allocation_ns=START, has_census=True)
    made.processes[1].last_allocation_ns = START + (100 * STEPS - 70) * MS
    made.processes[2] = Process(101, 100, name, "3.11", START, forked=True, end_ns=START + 2050 * MS, ending="exit")
    made.signatures.append(Signature(2, (), (Input(0, (4, 8), "float32"),)))
    made.holdings.append(Holding(1, 2, f"{name}[*]", "path", STEPS << 16, STEPS, STEPS << 16))
    return made


def _blocks(weight):
    def block(born_ms, died_ms, size, stack, process=1, **more):
        end = {"end_ns": OPEN} if died_ms is None else {"end_ns": START + died_ms * MS, "state": State.FREED}
        thread = {"process": process, "tid": 99 + process}
        return {"alloc_ns": START + born_ms * MS, "bytes": size, "stack": stack, "weight": 1, **thread, **end, **more}

    shared = {"source": Provider.SHARED, "share": 9}
    blocks = [
        block(0, None, 3 << 20, 5, census=1, tid=0, alloc_ns=START - 1),
        block(1015, 2050, 500_000, 4, process=2, state=State.LIVE, **shared),
        block(1016, 2050, 7000, 4, process=2, state=State.LIVE),
        block(1025, 3025, 500_000, 3, **shared),
        block(1525, 1535, 900, 4, state=State.UNKNOWN),
        block(2525, None, 4096, 4, device=CUDA_1),
    ]
    for ms in range(0, 100 * STEPS, 100):
        blocks += [block(ms + 10, ms + 90, 1 << 20, 1), block(ms + 20, None, 1 << 16, 2)]
        blocks += [block(ms + 30, ms + 40, 101, 3, weight=weight)]
    blocks.sort(key=lambda each: each["alloc_ns"])
    return [each | {"id": number, "address": (0x7F << 40) + (number << 24)} for number, each in enumerate(blocks, 1)]


def job(path, name="step", file="job.py", host="node-a", weight=1, **recorded):
    """Writes 4 s of a loop whose line 2 leaks 64 KiB a step, a worker that shares memory and exits, and a GPU block."""
    thread, starts = {"process": 1, "tid": 100}, range(START, START + 100 * STEPS * MS, 100 * MS)
    ops = [
        {"start_ns": ns + first * MS, "end_ns": ns + last * MS, "self_ns": own * MS, **thread, **more}
        for ns in starts
        for first, last, own, more in ((9, 11, 2, {"stack": 7}), (5, 15, 8, {"stack": 6, "signature": 1}))
    ]
    readings = [{"read_ns": ns + 1, "value": (9 << 20) + (n << 16), "process": 1} for n, ns in enumerate(starts)]
    objects = [
        {"id": 1, "alloc_ns": START + MS, "end_ns": START + 3000 * MS, "state": State.FREED, "stack": 1},
        {"id": 2, "alloc_ns": START + 2000 * MS, "end_ns": OPEN, "stack": 2},
    ]
    return write(
        path,
        _definitions(name, file, host, sample_bytes=0 if weight == 1 else 4096, **recorded),
        START + 100 * STEPS * MS,
        allocations=rows_of("allocations", _blocks(weight)),
        tensors=rows_of("tensors", [each | thread | {"weight": 1} for each in objects]),
        ops=rows_of("ops", ops),
        samples=rows_of("samples", [{"time_ns": ns + 7 * MS, "stack": 1, **thread} for ns in starts]),
        gauges=rows_of("gauges", [each | {"gauge": Gauge.ANONYMOUS} for each in readings]),
        out_of_memory=rows_of("out_of_memory", [{"time_ns": START + MS, "bytes": 1 << 50, "stack": 1, **thread}]),
        marks=rows_of("marks", [{"id": 1, "name": 1, "evidence": Evidence.VIEWED | Evidence.PARAMETER}]),
    )


def hostile(path):
    return job(path, HOSTILE, f"{HOSTILE}.py", f"../{HOSTILE}")


def empty(path):
    recording = Recording(START, ops=True, cpu_hertz=99, tensors=True, stopped_by="duration")
    return write(path, Definitions(recording), START + MS, 1)


def sprawling(path, stacks, blocks, depth=30):
    """Writes the worst case for a page: deep stacks that share nothing, and levels that change all the time."""
    random, definitions = np.random.default_rng(0), _definitions("step", "job.py", "node-a", tensors=False)
    first_frame, first_stack = len(definitions.frames), len(definitions.stacks)
    definitions.frames += [Frame(f"f{n}_{'x' * 80}", f"{'y' * 80}{n}.py", n, Origin.USER) for n in range(stacks)]
    paths = random.integers(first_frame, first_frame + stacks, (stacks, depth)).tolist()
    definitions.stacks += [Stack(tuple(path), ("aten::empty",)) for path in paths]
    rows, end_ns = np.zeros(blocks, ALLOCATION), START + 10**10
    rows["id"] = rows["address"] = np.arange(1, blocks + 1)
    rows["alloc_ns"] = np.linspace(START + 1, end_ns - 10**9, blocks)
    rows["end_ns"] = rows["alloc_ns"] + random.integers(1, 10**8, blocks)
    rows["bytes"], rows["stack"] = random.integers(1, 1 << 30, blocks), first_stack + random.integers(0, stacks, blocks)
    rows["process"], rows["tid"], rows["weight"], rows["state"] = 1, 100, 1, State.FREED
    return write(path, definitions, end_ns, max(1, blocks // 100_000), allocations=rows)
