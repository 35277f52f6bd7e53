"""`record --tensors`: the lives of tensor objects, and what they show of the blocks that they view."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

import numpy as np

from probes.layouts import Event
from tracer.capture.blocks.pairing import Pairing, settle, with_ends
from tracer.capture.sources.tensors import evidence
from tracer.capture.sources.tensors.block_index import BlockIndex
from tracer.capture.sources.tensors.names import Readings
from tracer.capture.sources.tensors.views import VIEW, Viewing
from tracer.capture.stacks.module_names import ModuleNames
from tracer.model.codes import Evidence, State
from tracer.model.definitions import Definitions
from tracer.model.schema import ALLOCATION, ENDING, LINK, MARK
from tracer.model.tables import Chunk, Integers, Table, join, project, where
from tracer.target.pytorch.naming import common_name


@dataclass
class _Followed:
    readings: Readings
    viewing: Viewing = field(default_factory=Viewing)
    # Tensors that the next reading is to look at, besides those that have names.
    others: Sequence[int] | None = None
    losses_at_reading: int = 0
    # Names are read again only if new code has run, or if a parameter or some state has ever gone.
    stacks_at_reading: int = 0
    named_blocks: Integers = field(default_factory=lambda: np.zeros(0, np.int64))
    replaces_tensors: bool = False


class TensorTracking:
    def __init__(self, definitions: Definitions, modules: ModuleNames, renew_stacks: Callable[[int], None]) -> None:
        self._definitions = definitions
        self._modules = modules
        self._renew_stacks = renew_stacks
        self._thread = ThreadPoolExecutor(1, "names")
        self._followed: dict[int, _Followed] = {}
        self._objects = Pairing()
        self._scopes = evidence.Scopes()
        self._names: dict[str, int] = {}
        self._is_ending = False
        self.live = self._objects.live

    @property
    def _losses(self) -> int:
        return self._definitions.recording.losses.get("tensors", 0)

    @property
    def is_reading(self) -> bool:
        return any(each.readings.is_busy or each.others is not None for each in self._followed.values())

    def begin_process(self, number: int, pid: int) -> None:
        self._followed[number] = _Followed(Readings(pid, self._thread))

    def look_at(self, number: int, tensors: Sequence[int]) -> None:
        self._followed[number].others = tensors

    def look_at_all(self) -> None:
        """For the end: a tensor may have been given another storage, and not been used since."""
        self._is_ending = True
        for each in self._followed.values():
            each.others = each.viewing.addresses()

    def finished_readings(self) -> list[int]:
        return [number for number, each in self._followed.items() if each.readings.is_finished]

    def read_if_due(self) -> None:
        for number, each in self._followed.items():
            has_model = each.readings.count or self._modules.is_waiting(number)
            has_news = each.replaces_tensors or each.stacks_at_reading < len(self._definitions.stacks)
            is_due = has_model and has_news and each.readings.is_due and not self._is_ending
            if is_due or (each.others is not None and not each.readings.is_busy):
                each.readings.begin(each.others or (), with_names=has_news)
                each.stacks_at_reading = len(self._definitions.stacks)
                each.others, each.losses_at_reading = None, self._losses

    def add_to(self, chunk: Chunk, events: Table, block_events: Table, before: Table, read: Sequence[int]) -> None:
        """`before` has the blocks that were live ahead of the chunk. `read` have readings that ended within it."""
        blocks = join([with_ends(before, chunk["endings"]), chunk["allocations"]], ALLOCATION)
        marks = [self._scopes.marks(block_events, chunk["allocations"], chunk["endings"])]
        links: list[Table] = []
        for number, each in self._followed.items():
            own = where(events, events["process"] == number)
            each.replaces_tensors |= bool(np.isin(chunk["endings"]["id"], each.named_blocks).any())
            if len(own) or number in read:
                index = BlockIndex(where(blocks, blocks["process"] == number))
                found = [self._follow(each, own, index)]
                found += [self._take_reading(number, index, chunk.end_ns)] if number in read else []
                marks, links = marks + [rows for rows, _ in found], links + [rows for _, rows in found]
        chunk.tables["marks"], chunk.tables["links"] = evidence.merged(join(marks, MARK)), join(links, LINK)

        lives = where(events, events["kind"] <= Event.TENSOR_DESTROY).copy()
        lives["kind"] = np.where(lives["kind"] == Event.TENSOR_CREATE, Event.ALLOCATE, Event.FREE)
        lives["size"] = lives["extra"] = 0
        paired = self._objects.pair(lives)
        chunk.tables["tensors"], chunk.tables["tensor_endings"] = paired["allocations"], paired["endings"]

    def _follow(self, followed: _Followed, events: Table, index: BlockIndex) -> tuple[Table, Table]:
        times, is_gradient = events["time"].astype(np.int64), events["kind"] == Event.TENSOR_GRADIENT
        blocks = index.ids(events["size"].astype(np.uint64), times)
        owners = index.ids(events["extra"][is_gradient], times[is_gradient])
        marks = [
            evidence.from_sightings(events, blocks),
            evidence.marks(blocks[is_gradient], Evidence.GRADIENT, owners),
            evidence.marks(owners, Evidence.PARAMETER),
        ]
        views = project(events, VIEW)
        views["block"], views["generation"] = blocks, events["share"]
        followed.readings.watch(events["address"][events["kind"] <= Event.TENSOR_DESTROY])
        return join(marks, MARK), followed.viewing.follow(where(views, ~is_gradient))

    def _take_reading(self, number: int, index: BlockIndex, now_ns: int) -> tuple[Table, Table]:
        followed = self._followed[number]
        reading = followed.readings.take()
        if reading.names.modules and self._modules.learn(number, reading.names.modules):
            self._renew_stacks(number)
        data = reading.data if followed.losses_at_reading == self._losses else {}
        addresses = np.fromiter(data.values(), np.uint64)
        # A block, like a tensor, is the one that was seen only if it was there from first to last.
        first, last = (index.ids(addresses, np.full(len(data), time_ns)) for time_ns in (reading.began_ns, now_ns))
        views, marks = np.zeros(len(data), VIEW), np.zeros(len(data), MARK)
        views["address"], views["generation"] = np.fromiter(data, np.uint64), self._losses
        views["block"] = marks["id"] = np.where(first == last, first, 0)
        views["kind"], marks["evidence"] = Event.TENSOR_SEEN, Evidence.VIEWED
        names = defaultdict(list)
        for at, (tensor, block) in enumerate(zip(data, marks["id"].tolist(), strict=True)):
            if tensor in reading.names.tensors:
                name, category = reading.names.tensors[tensor]
                marks["evidence"][at] = Evidence.VIEWED | Evidence[category.name]
                names[block].append(name)
        numbers = {block: self._number(common_name(own)) for block, own in names.items() if block}
        marks["name"] = [numbers.get(block, 0) for block in marks["id"].tolist()]
        lasting = marks["evidence"] & (Evidence.PARAMETER | Evidence.OPTIMIZER_STATE) != 0
        followed.named_blocks = marks["id"][lasting]
        # What changed while it was read has no name yet.
        followed.replaces_tensors |= not followed.named_blocks.all() or len(data) < len(reading.data)
        return where(marks, marks["id"] != 0), followed.viewing.follow(views)

    def _number(self, name: str) -> int:
        if name not in self._names:
            self._names[name] = len(self._definitions.names)
            self._definitions.names.append(name)
        return self._names[name]

    def finish_chunk(self, chunk: Chunk, ends: dict[int, int], in_doubt: bool) -> None:
        """`ends` has the times of the processes that ended in it."""
        endings = [chunk["tensor_endings"]]
        endings += [self._objects.end_all(chunk.end_ns, State.UNKNOWN)] if in_doubt else []
        for number, time_ns in ends.items():
            endings.append(self._objects.end_all(time_ns, State.LIVE, number))
            del self._followed[number]
        chunk.tables["tensor_endings"] = settle(chunk["tensors"], join(endings, ENDING))

    def close(self) -> None:
        self._thread.shutdown(cancel_futures=True)
