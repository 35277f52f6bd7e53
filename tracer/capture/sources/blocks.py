"""Takes the block events of every source, and writes their lifetimes."""

import numpy as np

from probes.assembly import Bpf
from probes.events import BLOCK_EVENT, BlockEvent
from tracer.capture.blocks.pairing import close_chunk
from tracer.capture.processes.traced import Traced
from tracer.capture.sources.base import EventBatch, Source
from tracer.model.codes import Domain, Provider
from tracer.model.schema import BLOCKS
from tracer.model.tables import Table, where


class Blocks(Source):
    bpf = Bpf(("shared.c", "blocks.c"), losses=("allocations", "frees", "unplaced_frees"), enums=(Domain, Provider))

    def prepare(self, process: Traced) -> None:
        process.settings["sample_bytes"] = self.capture.options.sample_bytes
        process.settings["gc_collecting"] = process.image.python.gc_collecting if process.image.python else 0

    def consume(self, batch: EventBatch) -> None:
        events = batch.events[BLOCK_EVENT]
        collected = where(events, (events["kind"] == BlockEvent.FREE) & (events["is_collected"] != 0))
        batch.chunk.add("collected_frees", collected, time_ns=collected["time"])
        events["signature"] = self.capture.stacks.catalog.look_up(events["signature"])
        self.capture.blocks.pair(events, batch.chunk)
        self.capture.note_activity(batch.chunk["allocations"])
        refused = where(events, events["kind"] == BlockEvent.OUT_OF_MEMORY)
        sizes = np.where(refused["size"] < 0, np.iinfo(np.int64).max, refused["size"])
        batch.chunk.add("out_of_memory", refused, time_ns=refused["time"], bytes=sizes)

    def settle(self, batch: EventBatch) -> None:
        chunk, blocks, endings = batch.chunk, self.capture.blocks, []
        if self.capture.losses.has_happened("unplaced_frees", batch.horizon_ns, is_urgent=bool(chunk.ended)):
            endings.append(blocks.end_all_as_unknown(chunk.end_ns))
        endings += [blocks.end_process(number, record.end_ns or 0) for number, record in chunk.ended.items()]
        close_chunk(chunk, BLOCKS, endings)

    def checkpoint(self) -> dict[str, Table]:
        return {"allocations": self.capture.blocks.live()}
