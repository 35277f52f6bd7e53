"""Whole recordings, described block by block and written by the real writer, in one file or in rotated ones."""

import dataclasses
import itertools
import json
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from click.testing import CliRunner

from tracer.cli.main import tensorsnoop
from tracer.failures import Failure
from tracer.model.codes import Provider, State, WindowState
from tracer.model.definitions import Definitions, Frame, Origin, Process, Recording, Stack
from tracer.model.schema import ALLOCATION, ENDING, LAYOUTS, OPEN
from tracer.model.tables import Chunk, project
from tracer.store.output import Output
from tracer.store.writer import Writer

MS = 10**6
WALL_TIME = 1.8e9


class Block(NamedTuple):
    """Times are milliseconds after the start. A block whose `born` is None was found by the census."""

    born: float | None
    died: float | None
    size: int
    site: int = 0
    process: int = 1
    share: int = 0
    weight: float = 1
    device: int = 0


def frame(line, source="x = f()", name="step", file="/job/train.py"):
    return Frame(name, file, line, Origin.USER, source)


def rows(name, /, **columns):
    table = np.zeros(len(next(iter(columns.values()))), LAYOUTS[name])
    for column, values in columns.items():
        table[column] = values
    return table


@dataclass
class Job:
    blocks: list = field(default_factory=list)
    sites: list = field(default_factory=lambda: [(frame(line), f"aten::op{line}") for line in range(1, 5)], repr=False)
    length: int = 100
    chunk: int = 10
    start_ns: int = 10**12
    host: str = "a"
    late: float = 0  # The milliseconds after WALL_TIME at which the recording starts.
    pid: int = 100
    census_chunk: int = 0
    options: dict = field(default_factory=dict)
    tables: dict = field(default_factory=dict)  # Rows of any table but allocations and endings, by its name.

    def __post_init__(self):
        recording = Recording(self.start_ns, WALL_TIME + self.late / 1000, self.host, root_pid=self.pid)
        self.definitions = made = Definitions(dataclasses.replace(recording, stopped_by="duration", **self.options))
        for place, op in self.sites:
            made.stacks.append(Stack((len(made.frames),), (op,)))
            made.frames.append(place)
        for number in {1, *(block.process for block in self.blocks)}:
            made.processes[number] = Process(self.pid + number - 1, 1, "python", "3.11", self.start_ns)
            made.processes[number].first_allocation_ns = self.start_ns
            made.processes[number].last_allocation_ns = self.at(self.length)
            made.processes[number].has_census = any(block.born is None for block in self.blocks)
        self.edges = [self.at(time) for time in (*range(0, self.length, self.chunk), self.length)]

    def at(self, milliseconds):
        return self.start_ns + round(milliseconds * MS)

    def with_window(self, length):
        """Gives the job a budget under which the probes were attached only for the first `length` milliseconds."""
        self.definitions.recording.budget = 0.01
        times = {"start_ns": [self.at(0), self.at(length)], "end_ns": [self.at(length), self.at(self.length)]}
        work = {"work_ns": [length * MS, (self.length - length) * MS], "seen_ns": [length * MS, 0]}
        self.tables["windows"] = rows(
            "windows", **times, **work, process=1, stretch=[WindowState.CLOSING, WindowState.RESTING]
        )
        return self

    def _allocations(self):
        blocks = sorted(self.blocks, key=lambda block: -1 if block.born is None else block.born)
        table = np.zeros(len(blocks), ALLOCATION)
        table["id"] = table["address"] = np.arange(1, len(blocks) + 1)
        table["alloc_ns"] = [self.start_ns - 1 if b.born is None else self.at(b.born) for b in blocks]
        table["end_ns"] = [OPEN if b.died is None or b.died > self.length else self.at(b.died) for b in blocks]
        table["state"] = np.where(table["end_ns"] == OPEN, State.LIVE, State.FREED)
        table["census"], table["stack"] = [b.born is None for b in blocks], [b.site + 1 for b in blocks]
        for column, name in (("bytes", "size"), ("process", "process"), ("share", "share"), ("weight", "weight")):
            table[column] = [getattr(block, name) for block in blocks]
        table["device"] = [block.device for block in blocks]
        table["source"] = np.where(table["share"], Provider.SHARED, Provider.ALLOCATOR)
        table["tid"] = self.pid + table["process"] - 1
        return table

    def write(self, path, first=0, last=None):
        """Writes the job and returns the path. A rotated file has only the chunks from `first` up to `last`."""
        table, edges = self._allocations(), self.edges[first : None if last is None else last + 1]
        found_ns, now = self.edges[min(self.census_chunk + 1, len(self.edges) - 1)], edges[0]
        known_ns = np.where(table["census"], found_ns, table["alloc_ns"])

        def as_seen(mask):
            seen = table[mask]
            unended = seen["end_ns"] > now
            seen["end_ns"][unended], seen["state"][unended] = OPEN, State.LIVE
            return seen

        def live():
            return {"allocations": as_seen((known_ns <= now) & (table["end_ns"] > now))}

        output = Output(str(path))
        writer = Writer(output, self.definitions, live, start_ns=now)
        for before, now in itertools.pairwise(edges):
            is_new = (known_ns > before) & (known_ns <= now)
            ends = (table["end_ns"] > before) & (table["end_ns"] <= now)
            chunk = Chunk(before, now, {"allocations": as_seen(is_new & (table["census"] == 0))})
            chunk.tables["endings"] = project(table[ends & (known_ns <= before)], ENDING)
            chunk.census = as_seen(table["census"] != 0) if now == found_ns else None
            for name, other in self.tables.items():
                time = next((c for c in ("alloc_ns", "time_ns", "read_ns", "end_ns") if c in other.dtype.names), None)
                times = other[time] if time else np.full(len(other), self.edges[1])
                chunk.tables[name] = other[(times > before) & (times <= now)]
            writer.write(chunk)
        writer.close()
        output.close()
        return str(path)


def call(*arguments):
    """Runs a command in this process and returns click's result. Any exception but a `Failure` is raised again."""
    result = CliRunner().invoke(tensorsnoop, list(map(str, arguments)))
    if not isinstance(result.exception, SystemExit | Failure | None):
        raise result.exception
    return result


def printed(*arguments):
    result = call(*arguments)
    assert result.exit_code == 0, result.stderr or result.exception
    return result.stdout


def answer(command, paths, *arguments):
    text = printed(command, "--json", *(word for path in paths for word in ("-i", path)), *arguments)
    return list(map(json.loads, text.splitlines())) if command == "script" else json.loads(text)
