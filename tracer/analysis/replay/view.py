"""A trace as the filters leave it, replayed a chunk at a time."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from tracer.analysis.attribution.labels import Labels
from tracer.analysis.attribution.sites import Sites
from tracer.analysis.replay.coverage import Coverage, coverage_of
from tracer.model.codes import State
from tracer.model.devices import device_name
from tracer.model.live_set import LiveSet
from tracer.model.schema import ALLOCATION, BLOCKS, ENDING, OPEN, WINDOW
from tracer.model.tables import Chunk, Table, empty, join, project, sorted_by, where
from tracer.store.reader import Trace


@dataclass(frozen=True)
class Selection:
    since_ns: int | None = None
    until_ns: int | None = None
    devices: tuple[str, ...] = ()  # "cuda" stands for every "cuda:N".
    pids: tuple[int, ...] = ()
    tids: tuple[int, ...] = ()


@dataclass
class Step:
    """Each table is of whole allocation rows."""

    carried: Table  # Live before the range began, or found by the census of a recording that began later.
    born: Table
    ended: Table  # Of all three kinds: carried, born earlier, and born in this step.


class View:
    def __init__(self, trace: Trace, selection: Selection | None = None, plumbing: bool = False) -> None:
        self._plumbing = plumbing
        self.trace = trace
        self.definitions = trace.definitions
        self.selection = selection = selection or Selection()
        self.start_ns = max(trace.start_ns, selection.since_ns or 0)
        self._until_ns = OPEN - 1 if selection.until_ns is None else selection.until_ns
        self.processes = {
            number: process
            for number, process in trace.definitions.processes.items()
            if not selection.pids or process.pid in selection.pids
        }

    @functools.cached_property
    def sites(self) -> Sites:
        return Sites(self.definitions, self._plumbing)

    @functools.cached_property
    def labels(self) -> Labels:
        return Labels(self.trace, self.sites)

    @functools.cached_property
    def coverage(self) -> dict[int, Coverage]:
        """By process. Empty without a budget."""
        if not self.definitions.recording.budget:
            return {}
        windows = join([chunk["windows"] for chunk in self.trace.chunks(self.start_ns, frozenset({"windows"}))], WINDOW)
        return {
            number: coverage_of(windows, number, process, self.start_ns, self.end_ns)
            for number, process in self.processes.items()
        }

    @property
    def has_gaps(self) -> bool:
        return any(each.has_gaps for each in self.coverage.values())

    @property
    def is_estimate(self) -> bool:
        return bool(self.definitions.recording.sample_bytes) or self.has_gaps

    def flow_weights(self, rows: Table) -> NDArray[np.float64]:
        """How many allocations each stands for in a total over time: those not sampled, and those between windows."""
        weights = rows["weight"].astype(np.float64)
        for number, coverage in self.coverage.items():
            weights[(rows["process"] == number) & (rows["census"] == 0)] /= coverage.share
        return weights

    @property
    def end_ns(self) -> int:
        return max(self.start_ns, min(self.trace.end_ns, self._until_ns))

    def parts(self) -> list["View"]:
        """One for each recording of the trace."""
        if len(self.trace.parts) == 1:
            return [self]
        views = [View(part, self.selection, self._plumbing) for part in self.trace.parts]
        for view in views:
            view.sites = self.sites
        return views

    def select(self, table: Table) -> Table:
        """Applies every filter but time."""
        selection = self.selection
        if selection.pids:
            table = where(table, np.isin(table["process"], list(self.processes)))
        if selection.tids:
            table = where(table, np.isin(table["tid"], selection.tids))
        if selection.devices and "device" in (table.dtype.names or ()):
            names = {device: device_name(device) for device in np.unique(table["device"]).tolist()}
            chosen = [key for key, name in names.items() if {name, name.partition(":")[0]} & {*selection.devices}]
            table = where(table, np.isin(table["device"], chosen))
        return table

    def chunks(self, wanted: frozenset[str]) -> Iterator[Chunk]:
        """From the checkpoint before the range to the range's end."""
        for chunk in self.trace.chunks(self.start_ns, wanted):
            if chunk.start_ns > self._until_ns:
                return
            yield chunk

    def within(self, table: Table, column: str) -> Table:
        return where(table, (table[column] >= self.start_ns) & (table[column] <= self._until_ns))

    def rows(self, name: str, time_column: str) -> Iterator[Table]:
        for chunk in self.chunks(frozenset({name})):
            if len(table := self.select(self.within(chunk[name], time_column))):
                yield table

    def made_in_range(self, rows: Table) -> Table:
        return where(rows, (rows["alloc_ns"] >= (self.selection.since_ns or 0)) & (rows["census"] == 0))

    def counts_as_made(self, step: Step) -> Table:
        """A rotated file begins with blocks from before its start. They count unless --since excludes them."""
        if not len(step.carried):
            return step.born
        carried = self.made_in_range(step.carried)
        return join([carried, step.born], ALLOCATION)


class Replay:
    """Once it has been iterated, `live` has the blocks that had not ended at the end of the range."""

    def __init__(self, view: View, names: tuple[str, str] = BLOCKS) -> None:
        self._view = view
        self._names = names
        self._live = LiveSet(ALLOCATION, "id")

    def live(self) -> Table:
        return self._live.rows()

    def __iter__(self) -> Iterator[Step]:
        view, started = self._view, False
        if view.start_ns > min(view.trace.end_ns, view.selection.until_ns or OPEN):
            return
        for chunk in view.chunks(frozenset(self._names)):
            born, endings = view.select(chunk[self._names[0]]), chunk[self._names[1]]
            carried = empty(ALLOCATION)
            if not started:
                _, _, born, endings = self._advance(born, endings, view.start_ns - 1)
                if chunk.end_ns < view.start_ns:
                    continue
                started, carried = True, sorted_by(self._live.rows(), "id")
            born, ended, _, _ = self._advance(born, endings, min(chunk.end_ns, view.end_ns))
            if (found := born["census"] != 0).any():
                carried, born = join([carried, where(born, found)], ALLOCATION), where(born, ~found)
            yield Step(carried, born, ended)

    def _advance(self, born: Table, endings: Table, until_ns: int) -> tuple[Table, Table, Table, Table]:
        """What was born and what ended up to a time, then the births and endings that are left."""
        later_births = where(born, born["alloc_ns"] > until_ns)
        born = where(born, born["alloc_ns"] <= until_ns)
        due = endings["end_ns"] <= until_ns
        later_endings, endings = where(endings, ~due), where(endings, due)

        outlives = born["end_ns"] > until_ns
        postponed = outlives & (born["end_ns"] != OPEN)
        if postponed.any():
            later_endings = join([later_endings, project(born[postponed], ENDING)], ENDING)
            born["end_ns"][postponed], born["state"][postponed] = OPEN, State.LIVE

        found, earlier = self._live.remove(endings["id"])
        earlier["end_ns"], earlier["state"] = endings["end_ns"][found], endings["state"][found]
        self._live.add(where(born, outlives))
        return born, join([earlier, where(born, ~outlives)], ALLOCATION), later_births, later_endings
