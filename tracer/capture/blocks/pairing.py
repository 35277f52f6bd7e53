"""Turns allocations and frees into lifetimes, a batch at a time."""

from collections.abc import Iterator

import numpy as np

from probes.layouts import Event
from tracer.model.codes import Provider, State
from tracer.model.live_set import LiveSet
from tracer.model.schema import ALLOCATION, ENDING, LAYOUTS, OPEN
from tracer.model.tables import Integers, Table, join, project, sorted_by, where


def _spaces(events: Table) -> Iterator[tuple[int, Integers]]:
    """An address means one block only within one process, device and allocator."""
    keys = events["process"].astype(np.int64) << 24 | events["device"].astype(np.int64) << 8 | events["source"]
    if len(keys) and (keys == keys[0]).all():
        yield int(keys[0]), np.arange(len(keys))
    elif len(keys):
        order = np.argsort(keys, kind="stable")
        for indices in np.split(order, np.flatnonzero(np.diff(keys[order])) + 1):
            yield int(keys[indices[0]]), indices


def _endings(rows: Table, end_ns: Integers | int, state: Integers | State) -> Table:
    endings = project(rows, ENDING)
    endings["end_ns"], endings["state"] = end_ns, state
    return endings


class Pairing:
    def __init__(self, sample_bytes: int = 0) -> None:
        self._sample_bytes = sample_bytes
        self._live: dict[int, LiveSet] = {}
        self._last_id = 0

    def live(self, process: int | None = None) -> Table:
        return join([space.rows() for key, space in self._live.items() if process in (None, key >> 24)], ALLOCATION)

    def pair(self, events: Table) -> dict[str, Table]:
        """`events` are allocations and frees in the order in which they happened, with `key` as the stack.

        `extra` is the number of the signature.
        """
        kinds, times = np.ascontiguousarray(events["kind"]), events["time"].astype(np.int64)
        born = self._begin(where(events, kinds == Event.ALLOCATE))
        row_of = np.cumsum(kinds == Event.ALLOCATE) - 1
        # Any event at a block's address ends it, but only a free that was seen proves when.
        verdicts = np.where(kinds == Event.FREE, State.FREED, State.UNKNOWN)
        endings, unmatched = [], []
        for key, indices in _spaces(events):
            addresses = events["address"][indices]
            order = np.argsort(addresses, kind="stable")
            indices, addresses = indices[order], addresses[order]
            first = np.concatenate(([True], addresses[1:] != addresses[:-1]))
            allocates = kinds[indices] == Event.ALLOCATE
            ends_previous = ~first & np.roll(allocates, 1)

            enders = indices[ends_previous]
            ended = row_of[indices[np.flatnonzero(ends_previous) - 1]]
            born["end_ns"][ended], born["state"][ended] = times[enders], verdicts[enders]

            space = self._live.setdefault(key, LiveSet(ALLOCATION, "address"))
            found, earlier = space.remove(addresses[first])
            enders = indices[first][found]
            endings.append(_endings(earlier, times[enders], verdicts[enders]))
            # These count as frees of older blocks too, and now their sizes are known.
            was_older = (earlier["census"] != 0) & (kinds[enders] == Event.FREE)
            events["size"][enders[was_older]] = earlier["bytes"][was_older]
            unmatched.append(enders[was_older])
            space.add(born.take(row_of[indices[allocates & np.roll(first, -1)]]))

            ends_previous[np.flatnonzero(first)[found]] = True
            unmatched.append(indices[~ends_previous & (kinds[indices] == Event.FREE)])
        older = events.take(np.sort(np.concatenate([np.zeros(0, np.int64), *unmatched])))
        older_frees = project(older, LAYOUTS["older_frees"])
        older_frees["time_ns"], older_frees["bytes"] = older["time"], older["size"]
        return {"allocations": born, "endings": join(endings, ENDING), "older_frees": older_frees}

    def _begin(self, events: Table) -> Table:
        born = project(events, ALLOCATION)
        born["id"] = np.arange(1, len(born) + 1) + self._last_id
        born["alloc_ns"], born["bytes"], born["stack"] = events["time"], events["size"], events["key"]
        born["end_ns"], born["weight"], born["signature"] = OPEN, 1, events["extra"]
        if self._sample_bytes:
            chance = -np.expm1(-born["bytes"] / self._sample_bytes)
            born["weight"] = np.where(born["source"] == Provider.ALLOCATOR, 1 / chance, 1)
        born["share"][born["source"] != Provider.SHARED] = 0
        self._last_id += len(born)
        return born

    def adopt(self, rows: Table) -> None:
        """Gives a census's blocks their IDs, and lets frees pair with them."""
        rows["id"] = np.arange(1, len(rows) + 1) + self._last_id
        self._last_id += len(rows)
        live = where(rows, rows["end_ns"] == OPEN)
        for key, indices in _spaces(live):
            self._live.setdefault(key, LiveSet(ALLOCATION, "address")).add(live.take(indices))

    def end_some(self, rows: Table, time_ns: int) -> Table:
        """Of live blocks, whose fate is then unknown."""
        for key, indices in _spaces(rows):
            self._live[key].remove(rows["address"][indices])
        return _endings(rows, time_ns, State.UNKNOWN)

    def end_all(self, time_ns: int, state: State, process: int | None = None) -> Table:
        """Ends every live block, or those of one process."""
        keys = [key for key in self._live if process in (None, key >> 24)]
        return _endings(join([self._live.pop(key).rows() for key in keys], ALLOCATION), time_ns, state)


def settle(born: Table, endings: Table) -> Table:
    """Writes the endings of blocks in `born` into their rows, and returns the others in the order of IDs."""
    endings = sorted_by(endings, "id")
    if not len(born):
        return endings
    own = where(endings, endings["id"] >= born["id"][0])
    rows = own["id"] - born["id"][0]
    born["end_ns"][rows], born["state"][rows] = own["end_ns"], own["state"]
    return endings[: len(endings) - len(own)]


def with_ends(live: Table, endings: Table) -> Table:
    """Blocks that were live ahead of a batch, with the ends that it gave them."""
    rows = sorted_by(live, "id")
    endings = where(endings, np.isin(endings["id"], rows["id"]))
    rows["end_ns"][np.searchsorted(rows["id"], endings["id"])] = endings["end_ns"]
    return rows
