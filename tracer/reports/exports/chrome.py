"""Writes the Trace Event format, as Perfetto and HolisticTraceAnalysis read it. Each event is on a line of its own."""

import functools
import itertools
import json
from collections.abc import Iterator

import numpy as np

from tracer.analysis.memory.gauges import readings, resident
from tracer.analysis.memory.gpus import find_gpus
from tracer.analysis.replay.batch import Batch, Changes
from tracer.analysis.replay.scan import batches
from tracer.analysis.replay.view import View
from tracer.analysis.time.steps import find_loops
from tracer.analysis.time.wall import WallTime, wall_spans
from tracer.model.codes import CacheCall, Category, Domain, Outcome, State
from tracer.model.devices import device_name
from tracer.model.tables import Table
from tracer.reports.parts import text
from tracer.reports.parts.call_paths import call_path
from tracer.reports.parts.provenance import caveats, epoch_offset_ns
from tracer.reports.parts.shared import Json

# No PID or TID on Linux reaches this (PID_MAX_LIMIT), so adding it makes an ID that no real one has.
_PID_LIMIT = 1 << 22
# A step begins within an op, and spans on one thread must nest, so steps have a thread of their own.
# It cannot be 0, which Perfetto takes for the main thread.
_STEPS_TID = _PID_LIMIT


def _micros(nanoseconds: int) -> str:
    """Returns microseconds as text, since a float loses the nanoseconds after some weeks of uptime."""
    return "{}.{:03}".format(*divmod(max(0, nanoseconds), 1000))


def _members(**members: object) -> str:
    """Encodes a JSON object without its braces, so that cached parts of an event can be joined as text."""
    return json.dumps(members, separators=(",", ":"))[1:-1]


def _columns(rows: Table, *names: str) -> Iterator[tuple[int, ...]]:
    return zip(*(rows[name].tolist() for name in names), strict=True)


class _Events:
    def __init__(self, view: View) -> None:
        self._view = view
        self._definitions = view.definitions
        hosts = sorted({process.host for process in view.processes.values()})
        # Two hosts may use one PID.
        self._pids = {n: each.pid + _PID_LIMIT * hosts.index(each.host) for n, each in view.processes.items()}
        self._loops = {loop.process: loop.steps for loop in find_loops(view)}
        self._site = functools.cache(lambda stack: _members(name=text.clean(text.place(view.sites.frame(stack)))))
        self._chain = functools.cache(lambda stack: text.clean(text.chain(view.definitions.stacks[stack])))

    def _at(self, phase: str, process: int, tid: int, time_ns: int, rest: str) -> str:
        return f'{{"ph":"{phase}","pid":{self._pids[process]},"tid":{tid},"ts":{_micros(time_ns)},{rest}}}'

    def _span(self, process: int, tid: int, start_ns: int, end_ns: int, rest: str) -> str:
        return self._at("X", process, tid, start_ns, f'"dur":{_micros(end_ns - start_ns)},{rest}')

    def _thread_name(self, process: int, tid: int, name: str) -> str:
        return self._at("M", process, tid, self._view.start_ns, _members(name="thread_name", args={"name": name}))

    def names(self) -> Iterator[str]:
        view = self._view
        for number, process in view.processes.items():
            rank = "" if process.rank is None else f"rank {process.rank}: "
            name = _members(name="process_name", args={"name": text.clean(rank + process.command[:100])})
            yield self._at("M", number, 0, view.start_ns, name)
        for (number, tid), name in self._definitions.threads.items():
            if number in view.processes:
                yield self._thread_name(number, tid, text.clean(name))

    def steps(self) -> Iterator[str]:
        view = self._view
        for number in view.processes:
            yield self._thread_name(number, _STEPS_TID, "steps")
            # HolisticTraceAnalysis fails on a trace with no span, and drops those of this category.
            yield self._span(number, _STEPS_TID, view.start_ns, view.end_ns, _members(cat="Trace", name="recording"))
        for number, steps in self._loops.items():
            for index, (start, end, peak, growth) in enumerate(
                _columns(steps, "start_ns", "end_ns", "peak_bytes", "growth_bytes")
            ):
                sizes = {"peak_bytes": peak, "growth_bytes": growth}
                rest = _members(cat="user_annotation", name=f"ProfilerStep#{index}", args=sizes)
                yield self._span(number, _STEPS_TID, start, end, rest)

    def wall(self) -> Iterator[str]:
        """Yields each thread's states on a track of their own, as they do not nest with its ops."""
        view, wall = self._view, WallTime(self._view)

        @functools.lru_cache(1 << 16)
        def describe(stack: int, kind: int) -> str:
            state = view.thread_states[kind]
            waits_for, activity = wall.activities.waits_for(stack, state), wall.activities.of(stack, state)
            details = {"state": state, "waits_for": waits_for, "line": text.clean(text.place(view.sites.frame(stack)))}
            name = f"wait: {waits_for}" if waits_for else activity.label
            return _members(cat="wall", name=name, args=details | {"part": activity.label})

        for number, threads in wall.threads.items():
            for tid in threads:
                name = text.clean(self._definitions.threads.get((number, tid), ""))
                yield self._thread_name(number, tid + _PID_LIMIT, f"{name} {tid}: state")
        for rows in wall_spans(view):
            columns = _columns(rows, "process", "tid", "start_ns", "end_ns", "stack", "kind")
            for process, tid, start, end, stack, kind in columns:
                yield self._span(process, tid + _PID_LIMIT, start, end, describe(stack, kind))
        for thread in wall.leaders:
            if thread.process not in self._loops:
                for index, edges in enumerate(itertools.pairwise(thread.step_edges.tolist())):
                    rest = _members(cat="user_annotation", name=f"ProfilerStep#{index}")
                    yield self._span(thread.process, _STEPS_TID, *edges, rest)

    def ops(self) -> Iterator[str]:
        @functools.lru_cache(1 << 16)
        def describe(stack: int, signature: int, outcome: int) -> str:
            name = (self._definitions.stacks[stack].ops or ("[unknown]",))[-1]
            arguments: Json = {}
            if outcome != Outcome.RETURNED:
                arguments["outcome"] = "raised" if outcome == Outcome.RAISED else "unknown"
            if known := self._definitions.signatures[signature]:
                arguments |= {"Input Dims": known.shapes(), "Input type": [each or "" for each in known.dtypes()]}
            return _members(cat="cpu_op", name=text.clean(name), args=arguments)

        for rows in self._view.rows("ops"):
            columns = _columns(rows, "process", "tid", "start_ns", "end_ns", "stack", "signature", "outcome")
            for process, tid, start, end, stack, signature, outcome in columns:
                # An end that was never seen would overlap the ops that came after it.
                end = start if outcome == Outcome.UNKNOWN else end
                yield self._span(process, tid, start, end, describe(stack, signature, outcome))

    def instants(self) -> Iterator[str]:
        @functools.lru_cache(1 << 16)
        def sample(stack: int) -> str:
            details = {"function": text.clean(text.place(call_path(self._view, stack)[0])), "ops": self._chain(stack)}
            return f"{self._site(stack)},{_members(cat='sample', s='t', args=details)}"

        for rows in self._view.rows("samples"):
            for process, tid, time_ns, stack in _columns(rows, "process", "tid", "time_ns", "stack"):
                yield self._at("i", process, tid, time_ns, sample(stack))
        for rows in self._view.rows("out_of_memory"):
            for process, tid, time_ns, size, device in _columns(rows, "process", "tid", "time_ns", "bytes", "device"):
                details = {"bytes": size, "device": device_name(device)}
                rest = _members(cat="out_of_memory", name="out of memory", s="p", args=details)
                yield self._at("i", process, tid, time_ns, rest)

    def rss(self) -> Iterator[str]:
        for rows in readings(self._view):
            for (process, time_ns), size in resident(rows).items():
                yield self._at("C", process, 0, time_ns, _members(name="RSS", args={"bytes": size}))

    def gpus(self) -> Iterator[str]:
        """Yields the GPUs' counters and cache calls. Reserved bytes come from segments if known, else from gauges."""
        gpus = find_gpus(self._view)
        for process, device in gpus.readings:
            levels = gpus.sampled_levels(process, device)
            if gpus.has_segments(device):
                levels["reserved"] = gpus.levels(Domain.SEGMENT, device, process)
            for name, (times_ns, sizes) in levels.items():
                title = f"{'outside PyTorch' if name == 'outside' else name} on {device_name(device)}"
                for time_ns, size in dict(zip(times_ns.tolist(), sizes.tolist(), strict=True)).items():
                    yield self._at("C", process, 0, time_ns, _members(name=title, args={"bytes": size}))
        for rows in self._view.rows("cache_calls"):
            for process, tid, time_ns, stack, call in _columns(rows, "process", "tid", "time_ns", "stack", "call"):
                details = {"line": text.clean(text.place(self._view.sites.frame(stack)))}
                rest = _members(cat="cache", name=CacheCall(call).name.lower(), s="t", args=details)
                yield self._at("i", process, tid, time_ns, rest)

    def _lifetime(self, phase: str, process: int, tid: int, time_ns: int, block: int, stack: int, rest: str) -> str:
        identity = f'"cat":"memory","id2":{{"local":"{block:#x}"}},{self._site(stack)}'
        return self._at(phase, process, tid, max(time_ns, self._view.start_ns), f'{identity},"args":{{{rest}}}')

    def _births(self, batch: Batch) -> Iterator[str]:
        view, labels = self._view, self._view.labels

        @functools.cache
        def describe(stack: int, device: int, category: int, name: int) -> str:
            tensor = labels.text(name)
            details = {"category": Category(category).label, "tensor": tensor and text.clean(tensor)}
            known = {key: value for key, value in details.items() if value}
            return _members(device=device_name(device), ops=self._chain(stack), **known)

        for rows in (batch.carried, batch.born):
            weights = view.flow_weights(rows) * np.isin(rows["id"], batch.made.rows["id"])
            more = zip(weights.tolist(), labels.categories(rows).tolist(), labels.names(rows).tolist(), strict=True)
            columns = _columns(rows, "process", "tid", "alloc_ns", "id", "stack", "device", "bytes")
            for event, (weight, category, name) in zip(columns, more, strict=True):
                process, tid, time_ns, block, stack, device, size = event
                rest = f'"bytes":{size},"weight":{weight:.9g},{describe(stack, device, category, name)}'
                yield self._lifetime("b", process, tid, time_ns, block, stack, rest)

    def _ends(self, rows: Table) -> Iterator[str]:
        states, last_ns = [_members(state=state.name.lower()) for state in State], self._view.end_ns
        for process, tid, end, block, stack, state in _columns(
            rows, "process", "tid", "end_ns", "id", "stack", "state"
        ):
            yield self._lifetime("e", process, tid, min(end, last_ns), block, stack, states[state])

    def _levels(self, changed: Changes, levels: dict[tuple[int, int], int]) -> Iterator[str]:
        columns = (changed["process"], changed["device"], changed.time_ns, changed.own_deltas)
        for process, device, time_ns, delta in zip(*(column.tolist() for column in columns), strict=True):
            level = levels[process, device] = levels.get((process, device), 0) + delta
            rest = f'"name":"live on {device_name(device)}","args":{{"bytes":{level}}}'
            yield self._at("C", process, 0, max(time_ns, self._view.start_ns), rest)

    def memory(self) -> Iterator[str]:
        levels: dict[tuple[int, int], int] = {}
        for batch in batches(self._view):
            yield from self._births(batch)
            yield from self._ends(batch.unended if batch.is_last else batch.ended)
            yield from self._levels(batch.changes, levels)


def chrome(view: View) -> Iterator[bytes]:
    header: Json = {"schemaVersion": 1, "displayTimeUnit": "ns", "baseTimeNanoseconds": epoch_offset_ns(view)}
    if len(ranks := {process.rank for process in view.processes.values()} - {None}) == 1:
        # HolisticTraceAnalysis finds this only with the space after the colon, and ahead of the events.
        header["distributedInfo"] = {"rank": ranks.pop()}
    yield f'{json.dumps(header)[:-1]},\n"traceEvents": ['.encode()
    events, separator = _Events(view), "\n"
    sources = [events.names, events.steps, events.ops, events.instants, events.rss, events.gpus, events.memory]
    if view.definitions.recording.wall:
        sources.append(events.wall)
    for source in sources:
        for event in source():
            yield f"{separator}{event}".encode()
            separator = ",\n"
    yield f"\n],\n{_members(otherData={'warnings': list(map(text.clean, caveats(view)))})}}}\n".encode()
