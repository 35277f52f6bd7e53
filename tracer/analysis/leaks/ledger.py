"""Under a budget, the ledger estimates what a process keeps from the blocks that outlived each window."""

import math
from collections import defaultdict, deque
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from tracer.analysis.leaks.footprint import Footprints
from tracer.analysis.replay.grouping import Key, group
from tracer.analysis.replay.nesting import is_block
from tracer.model.codes import State, WindowState
from tracer.model.devices import CPU
from tracer.model.lifetimes import LiveRows
from tracer.model.schema import ALLOCATION
from tracer.model.tables import Chunk, Integers, Mask, Table, estimated_bytes, join, where

_MOST_OUTLIVERS = 200_000
_LEVELS_KEPT = 64
_SLICES = 20
_SLOWING_MARGIN = 0.35
# About what a TensorImpl, a StorageImpl, a Python object and their alignment take.
_BYTES_PER_TENSOR = 600
# For each stack: its longest life within a window; and of its blocks that were freed unseen, the longest time
# to the end of their window and their number.
_LONGEST_LIFE, _LONGEST_UNSEEN, _REUSED = range(3)


def margin_of(sizes: NDArray[np.floating] | Integers) -> float:
    """Returns the relative error of a sum of weighted blocks, from their number and the probes' slowing of them."""
    return math.hypot(2 * math.sqrt((sizes.astype(float) ** 2).sum()) / max(1, float(sizes.sum())), _SLOWING_MARGIN)


@dataclass
class Account:
    """Sums up one process's windows."""

    start_ns: int
    attached_ns: int = 0
    cost_ns: int = 0
    work_ns: int = 0
    seen_ns: int = 0
    closed: int = 0
    # Allocations less frees: in the open window, and over the others but the first, with their squares.
    open_net: int = 0
    net: int = 0
    net_squares: int = 0

    def close_window(self) -> None:
        net = self.open_net if self.closed else 0
        self.net, self.net_squares = self.net + net, self.net_squares + net**2
        self.open_net, self.closed = 0, self.closed + 1

    def share_gained(self, kept_blocks: float) -> float:
        """Returns the share of seemingly kept blocks that is a real gain, as a queue frees older ones unseen."""
        if self.closed < 3:
            return 1.0
        count = self.closed - 1
        net = self.net * self.closed / count + self.open_net
        noise = 2 * math.sqrt(max(0, self.net_squares - self.net**2 / count) * self.closed / (count - 1)) + 1
        if kept_blocks <= 1.5 * net + noise:
            return 1.0
        return net / kept_blocks if net > noise else 0.0

    @property
    def scale(self) -> float:
        """Gives the ratio of all the work to that which was seen."""
        return max(1.0, (self.work_ns + 1) / (max(0, self.seen_ns) + 1)) if self.closed else 1.0


@dataclass
class Ledger:
    now_ns: int = 0
    accounts: dict[int, Account] = field(default_factory=dict)
    footprints: Footprints = field(default_factory=Footprints)
    # By process, stack and device: when a window closed, and the bytes that were live then.
    closing_levels: dict[Key, deque[tuple[int, int]]] = field(
        default_factory=lambda: defaultdict(lambda: deque(maxlen=_LEVELS_KEPT))
    )
    _outlivers: LiveRows = field(default_factory=LiveRows)
    _stacks: Integers = field(default_factory=lambda: np.zeros((3, 0), np.int64))

    def add(self, chunk: Chunk, ended: Table) -> None:
        """`ended` has the whole rows of the blocks that ended in the chunk."""
        self.now_ns = chunk.end_ns
        self.footprints.add(chunk["gauges"])
        if not (self.accounts or len(chunk["windows"])):
            return
        self._make_room(ended["stack"])
        ended = where(ended, (ended["census"] == 0) & is_block(ended))
        for start_ns, end_ns, cost_ns, work_ns, seen_ns, _, net_blocks, process, state in chunk["windows"].tolist():
            account = self.accounts.setdefault(process, Account(start_ns))
            account.attached_ns += 0 if state == WindowState.RESTING else end_ns - start_ns
            account.cost_ns += cost_ns
            account.work_ns += work_ns
            account.seen_ns += seen_ns
            account.open_net += net_blocks
            if state == WindowState.CLOSING:
                account.close_window()
                own = (ended["process"] == process) & (ended["end_ns"] == end_ns) & (ended["state"] == State.UNKNOWN)
                self._add_outlivers(where(ended, own))
        freed, (_, reused) = where(ended, ended["state"] == State.FREED), self._outlivers.remove(chunk["reuses"]["id"])
        np.maximum.at(self._stacks[_LONGEST_LIFE], freed["stack"], freed["end_ns"] - freed["alloc_ns"])
        np.maximum.at(self._stacks[_LONGEST_UNSEEN], reused["stack"], reused["end_ns"] - reused["alloc_ns"])
        np.add.at(self._stacks[_REUSED], reused["stack"], 1)

    def _make_room(self, stacks: Integers) -> None:
        if (missing := int(stacks.max(initial=0)) + 1 - self._stacks.shape[1]) > 0:
            self._stacks = np.pad(self._stacks, ((0, 0), (0, missing)))

    def _add_outlivers(self, rows: Table) -> None:
        keys, codes = group([rows["process"], rows["stack"], rows["device"]])
        for key, level in zip(keys, np.bincount(codes, estimated_bytes(rows)).tolist(), strict=True):
            self.closing_levels[key].append((int(rows["end_ns"][0]), int(level)))
        self._outlivers.add(rows)
        if len(self._outlivers) > _MOST_OUTLIVERS:
            rows = self._outlivers.rows()
            # Each that is left stands for one more. Chance picks them, as a loop's blocks come in a pattern.
            rows = where(rows, np.random.default_rng(len(rows)).random(len(rows)) < 0.5)
            rows["weight"] *= 2
            self._outlivers = LiveRows()
            self._outlivers.add(rows)

    def forget(self, process: int) -> None:
        rows = self._outlivers.rows()
        self._outlivers.remove(rows["id"][rows["process"] == process])
        self.accounts.pop(process, None)
        self.footprints.forget(process)
        for key in [key for key in self.closing_levels if key[0] == process]:
            del self.closing_levels[key]

    def _has_gaps(self, rows: Table) -> Mask:
        return np.isin(rows["process"], [number for number, account in self.accounts.items() if account.closed])

    def kept(self, live: Table, site_of_stack: Integers) -> Table:
        """Finds the blocks that seem never to be freed in processes with gaps, weighted to stand for their like."""
        live = where(live, self._has_gaps(live) & (live["census"] == 0) & is_block(live)).copy()
        live["end_ns"] = self.now_ns
        rows = join([self._outlivers.rows(), live], ALLOCATION)
        self._make_room(rows["stack"])
        # Where many were freed unseen, the rest will be too. A few prove nothing of the others.
        churns = 4 * self._stacks[_REUSED] > np.bincount(rows["stack"], minlength=self._stacks.shape[1])
        lives = np.maximum(self._stacks[_LONGEST_LIFE], self._stacks[_LONGEST_UNSEEN] * churns)
        rows = where(rows, rows["end_ns"] - rows["alloc_ns"] > lives[rows["stack"]])
        parts = []
        for process, device in group([rows["process"], rows["device"]])[0]:
            own = where(rows, (rows["process"] == process) & (rows["device"] == device))
            parts.append(self._weighted(self._sustained(own, site_of_stack), lives, process, device))
        return join(parts, ALLOCATION)

    def _sustained(self, rows: Table, site_of_stack: Integers) -> Table:
        """Keeps the blocks of sites that kept some at several times, and lately too. Warm-up does neither."""
        start_ns, sites = self.accounts[int(rows["process"][0])].start_ns, site_of_stack[rows["stack"]]
        slices = np.clip((rows["alloc_ns"] - start_ns) / (self.now_ns - start_ns + 1) * _SLICES, 0, _SLICES - 1)
        used = np.zeros((int(sites.max()) + 1, _SLICES), bool)
        used[sites, slices.astype(np.int64)] = True
        return where(rows, ((used.sum(axis=1) >= 2) & used[:, _SLICES // 2 :].any(axis=1))[sites]).copy()

    def _weighted(self, rows: Table, lives: Integers, process: int, device: int) -> Table:
        account = self.accounts[process]
        if not len(rows) or not (gained := account.share_gained(float(rows["weight"].sum()))):
            return rows[:0]
        # Near a window's end, a block that is kept cannot be told from one that is about to be freed.
        window_ns = account.attached_ns / account.closed + 1
        clear = np.maximum(0.1, 1 - lives[rows["stack"]] / window_ns)
        weights = rows["weight"] * account.scale * gained / clear
        sizes = rows["bytes"] * weights
        estimate, growth = float(sizes.sum()), self.footprints.growth(process, device, self.now_ns - account.start_ns)
        if growth is None:
            return rows[:0]
        # The process's own growth is the better figure where it is near. It is always a ceiling.
        own_share = estimate / (estimate + _BYTES_PER_TENSOR * float(weights.sum())) if device == CPU else 1
        tolerance = 2 * margin_of(sizes) * estimate
        near = [each * own_share for each in growth if abs(each * own_share - estimate) <= tolerance]
        total = min([*near, estimate][0], growth.most)
        rows["weight"] = weights * total / estimate
        return rows if total > 0 else rows[:0]

    def estimate(self, live: Table, site_of_stack: Integers) -> Table:
        """Returns all that is live, as far as is known."""
        kept = self.kept(live, site_of_stack)
        return join([where(live, ~np.isin(live["id"], kept["id"])), kept], ALLOCATION)
