"""Writes the text of `perf script`: one sample for each event, whose period is its bytes or nanoseconds."""

import functools
import os
import re
from collections.abc import Iterator

import numpy as np

from tracer.analysis.memory.stack_sums import Measure, weighed
from tracer.analysis.replay.scan import batches
from tracer.analysis.replay.view import View
from tracer.model.definitions import Frame
from tracer.reports.parts.call_paths import call_path, location
from tracer.reports.parts.text import clean

_EVENTS = {
    Measure.ALLOCATED: "allocated-bytes",
    Measure.LIVE: "live-bytes",
    Measure.CPU: "cpu-clock",
    Measure.OPS: "op-self-time",
    Measure.WALL: "wall-clock",
}
# Readers cut a symbol at its first parenthesis, and fold stacks with semicolons.
_RESERVED = str.maketrans({"(": "[", ")": "]", ";": r"\x3b"})
_CACHED_STACKS = 8192


def _frame_line(frame: Frame) -> str:
    symbol = " ".join(filter(None, [(frame.name or "").strip() or "[unknown]", location(frame)]))
    library = frame.library or ("[python]" if frame.file else "[torch]")
    symbol, library = (clean(text).translate(_RESERVED) for text in (symbol, library.replace(" ", "_")))
    # inferno 0.12 looks for a Rust hash in the last 17 bytes, and panics if they begin inside a letter.
    while len(raw := symbol.encode()) > 17 and raw[-17] & 0xC0 == 0x80:
        symbol += "_"
    return f"\t{abs(frame.address or 0):16x} {symbol} ({library})\n"


def perf_script(view: View, measure: Measure) -> Iterator[bytes]:
    definitions, frame_line, event = view.definitions, functools.cache(_frame_line), _EVENTS[measure]

    @functools.lru_cache(_CACHED_STACKS)
    def stack_lines(stack: int) -> bytes:
        return f"{''.join(map(frame_line, call_path(view, stack)))}\n".encode()

    @functools.lru_cache(_CACHED_STACKS)
    def thread(number: int, tid: int) -> str:
        process = definitions.processes[number]
        name = definitions.threads.get((number, tid)) or os.path.basename(process.command.partition(" ")[0])
        # Readers split the header at spaces, and need two letters. The CPU is not recorded.
        word = re.sub(r"[^\w.+-]", "_", name[:15]).ljust(2, "_")
        return f"{word} {process.pid}/{tid or process.pid} [000]"

    for batch in batches(view, measure.tables):
        rows, times, _, amounts = weighed(view, batch, measure)
        order = np.argsort(times, kind="stable")
        columns = (rows["process"], rows["tid"], times, amounts, rows["stack"])
        for process, tid, time_ns, amount, stack in zip(*(each[order].tolist() for each in columns), strict=True):
            # Readers count a period of 0 as 1.
            if amount > 0:
                header = f"{thread(process, tid)} {time_ns // 10**9}.{time_ns % 10**9 // 1000:06}: {amount} {event}:\n"
                yield header.encode() + stack_lines(stack)
