"""`record --holders` finds what holds the blocks of each stack when the recording ends."""

import contextlib
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor

from probes.events import BLOCK_EVENT
from tracer.capture.collector import Collector
from tracer.failures import Failure, log
from tracer.model.census import Holders
from tracer.model.codes import Domain
from tracer.model.definitions import Holding
from tracer.model.tables import Table
from tracer.target.holders import find_holders
from tracer.target.process.live import LiveProcess

_KEPT = 2000


def _find(live: LiveProcess) -> Holders:
    try:
        with contextlib.closing(live.copy()) as process:
            return find_holders(process)
    except (OSError, Failure) as error:
        log.debug("could not find the holders in process %d: %s", live.pid, error)
        return Holders(live.pid, warnings=[error.cause if isinstance(error, Failure) else "the process had exited"])


def find_holdings(collector: Collector) -> list[Holding]:
    """Is called after the last chunk. It goes on pairing blocks, as a buffer may be replaced in every step."""
    capture = collector.capture
    stacks: dict[tuple[int, int, int], int] = {}

    def note(blocks: Table) -> None:
        blocks = blocks[(blocks["census"] == 0) & (blocks["domain"] == Domain.TENSOR)]
        keys = zip(*(blocks[name].tolist() for name in ("process", "device", "address")), strict=True)
        stacks.update(zip(keys, blocks["stack"].tolist(), strict=True))

    note(capture.blocks.live())
    processes = {number for number, _, _ in stacks}
    subjects = {number: each.live for number, each in capture.processes.items() if number in processes}
    with ThreadPoolExecutor(1) as thread:
        searches = {number: thread.submit(_find, live) for number, live in subjects.items()}
        done = False
        while not done:
            done = all(search.done() for search in searches.values())
            for batch in collector.batches(time.monotonic_ns(), capture.programs.events.pending):
                capture.blocks.pair(batch.events[BLOCK_EVENT], batch.chunk)
                note(batch.chunk["allocations"])
            time.sleep(0.05)

    holdings = []
    for number, search in searches.items():
        for warning in search.result().warnings:
            capture.warn(f"the holders in process {subjects[number].pid} are partial: {warning}")
        for holder in search.result().holders:
            sizes = defaultdict(list)
            for storage in holder.storages:
                sizes[stacks.get((number, storage.device, storage.block_address))].append(storage.bytes)
            viewed = holder.viewed_bytes / holder.bytes
            for stack, own in sizes.items():
                if stack is not None:
                    amounts = sum(own), len(own), round(viewed * sum(own))
                    holdings.append(Holding(number, stack, holder.path, holder.kind, *amounts))
    return sorted(holdings, key=lambda holding: -holding.bytes)[:_KEPT]
