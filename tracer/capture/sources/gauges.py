"""Reads each process's memory use as the kernel, malloc, the GPU's allocator and its driver see it."""

import contextlib
import itertools
import struct
import time
from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np

from probes.layouts import PROCESS, Detail
from tracer.capture.heap.mapped_files import MappedFiles
from tracer.capture.options import Options
from tracer.capture.processes.traced import Traced
from tracer.capture.sources.base import Capture, EventBatch, Source
from tracer.capture.sources.gpu_readings import GpuReader, GpuUse
from tracer.failures import survived
from tracer.model.codes import Gauge
from tracer.model.devices import CPU, CUDA
from tracer.model.schema import GAUGE
from tracer.model.tables import Table, join, project, where
from tracer.target.process.glibc import free_resident_bytes
from tracer.target.process.live import LiveProcess
from tracer.target.process.pages import Pages

_SHORTEST_PERIOD = 0.4
# Readings hold a process's memory map for a moment, so they are spaced by what they cost.
_PERIOD_PER_COST = 100
_BUDGET_SHARE = 0.2
# With no budget the first ones come sooner, so that a short recording of a large job has enough to show a trend.
_EARLY_ROUNDS, _EARLY_PERIOD_PER_COST = 8, 20
# With --heap they also confirm its estimates, and that takes many, as each is off by up to a step's swing.
_HEAP_HASTE = 3
_NOTABLE_ARENA_BYTES = 1 << 20
_SECONDS_BETWEEN_URGENT = 1.0
_READING = np.dtype([(name, GAUGE[name]) for name in ("process", "device", "gauge", "value")])
_STATUS = {
    "RssAnon": Gauge.ANONYMOUS,
    "RssFile": Gauge.FILE,
    "RssShmem": Gauge.SHARED_RESIDENT,
    "VmSwap": Gauge.SWAP,
    "VmSize": Gauge.MAPPED,
}
_OTHER_NAMESPACE = (
    "NVML does not know process {} by that number, so the driver's figures are missing;"
    " run tensorsnoop in the host's PID namespace"
)


def _kilobytes(text: str) -> dict[str, int]:
    fields = (line.split() for line in text.split("\n") if line.endswith(" kB"))
    return {words[0].rstrip(":"): 1024 * int(words[1]) for words in fields if len(words) == 3 and words[1].isdigit()}


def _of_fork(process: LiveProcess, status: Mapping[str, int]) -> dict[Gauge, int]:
    """Its RSS is mostly its parent's pages. Only those that it has copied or made are its own."""
    return {Gauge.PRIVATE: _kilobytes(process.text("smaps_rollup"))["Private_Dirty"], Gauge.MAPPED: status["VmSize"]}


class Gauges(Source):
    def __init__(self, capture: Capture) -> None:
        super().__init__(capture)
        budget, maps = capture.options.budget, capture.programs.maps
        usual = max(_PERIOD_PER_COST, 1 / (budget * _BUDGET_SHARE)) if budget else _PERIOD_PER_COST
        early = [] if capture.options.reading_budget else [_EARLY_PERIOD_PER_COST] * _EARLY_ROUNDS
        self._periods_per_cost = itertools.chain(early, itertools.repeat(usual))
        self._haste = _HEAP_HASTE if capture.options.heap and not budget else 1
        self._gpus = GpuReader(maps["device_totals"], maps["device_floors"])
        self._files = MappedFiles()
        self._thread = ThreadPoolExecutor(1, "gauges")
        self._round: Future[tuple[Table, dict[int, GpuUse]]] | None = None
        self._taken: list[Table] = []
        self._due = self._urgent_due = 0.0
        self._has_refusal = False
        capture.on(Detail.REFUSAL, self._note_refusal)

    @staticmethod
    def is_wanted(options: Options) -> bool:
        return options.memory

    def _note_refusal(self, _: bytes) -> None:
        self._has_refusal = True

    def _subjects(self) -> dict[int, Traced]:
        return {number: each for number, each in self.capture.processes.items() if each.enabled_ns}

    def _read_process(self, subject: Traced, use: GpuUse) -> dict[Gauge, int]:
        """Whatever is wrong with one process costs only its own readings."""
        with survived("read a process's memory use", Exception), contextlib.closing(subject.live.copy()) as process:
            record, is_forked, free = subject.record, subject.record.forked, []
            options = self.capture.options
            # Until a fork has used a GPU itself, the allocator that it has is a copy of its parent's.
            if not is_forked or use.gauges or subject.has_gpu_events:
                with contextlib.closing(Pages(process)) as pages:
                    # This comes first, as its first time is slow and a round's readings are dated by its end.
                    if options.records(CUDA):
                        self._gpus.read_allocator(subject, pages, use)
                    if options.records(CPU) and not is_forked:
                        free = free_resident_bytes(pages)
            # Without the CPU's tensors, their growth would be taken for that of the heap.
            if not options.records(CPU):
                return {}
            status = _kilobytes(process.text("status"))
            if record.has_heap:
                self._files.read(subject.number, process, status["RssFile"])
            if is_forked:
                return _of_fork(process, status)
            readings = {gauge: status[name] for name, gauge in _STATUS.items()}
            record.malloc_arenas = max(record.malloc_arenas, sum(each >= _NOTABLE_ARENA_BYTES for each in free[1:]))
            return readings | {Gauge.HEAP_FREE: sum(free)} if free else readings
        return {}

    def _read(self, subjects: Mapping[int, Traced], is_urgent: bool) -> tuple[Table, dict[int, GpuUse]]:
        began, uses = time.thread_time() - self._gpus.setup_seconds, self._gpus.reported(subjects)
        readings = [(n, 0, *item) for n, each in subjects.items() for item in self._read_process(each, uses[n]).items()]
        read_ns = time.monotonic_ns()
        self._gpus.ask_the_driver({subjects[n].live.pid: use for n, use in uses.items() if use.is_active}, is_urgent)
        readings += ((number, *key, value) for number, use in uses.items() for key, value in use.gauges.items())
        cost = time.thread_time() - self._gpus.setup_seconds - began
        self._due = time.monotonic() + max(_SHORTEST_PERIOD, next(self._periods_per_cost) * cost) / self._haste
        return project(np.array(readings, _READING), GAUGE, read_ns=read_ns), uses

    def _keep(self, rows: Table, uses: Mapping[int, GpuUse]) -> None:
        self._taken.append(rows)
        for number, process in self.capture.processes.items():
            record, use = process.record, uses.get(number, GpuUse())
            process.gpu_backend = use.backend or process.gpu_backend
            record.gpus = tuple({gpu.device: gpu for gpu in (*record.gpus, *use.gpus)}.values())
            if use.is_unknown_to_nvml and process.live.has_memory:
                self.capture.warn(_OTHER_NAMESPACE.format(record.pid))
            if settings := self.capture.programs.maps["processes"].get(struct.pack("I", number)):
                record.has_tensor_heap |= bool(np.frombuffer(settings, PROCESS)["glibc_headers"][0] < 0)

    def _collect(self, wait: bool) -> None:
        if self._round and (wait or self._round.done()):
            self._keep(*self._round.result())
            self._round = None

    def poll(self) -> None:
        self._collect(wait=False)
        now = time.monotonic()
        is_urgent = self._has_refusal and now >= self._urgent_due
        if not self._round and (is_urgent or now >= self._due) and (subjects := self._subjects()):
            self._round = self._thread.submit(self._read, subjects, is_urgent)
            if is_urgent:
                self._has_refusal, self._urgent_due = False, now + _SECONDS_BETWEEN_URGENT

    def at_boundary(self) -> None:
        self._collect(wait=True)
        self._keep(*self._read(self._subjects(), is_urgent=True))

    def consume(self, batch: EventBatch) -> None:
        # A process's last reading and its GPUs must be written before it is forgotten.
        self._collect(wait=bool(batch.chunk.ended) and len(batch.chunk["out_of_memory"]) > 0)
        rows, self._taken = join(self._taken, GAUGE), []
        batch.chunk.add("gauges", where(rows, np.isin(rows["process"], list(self.capture.processes))))
        self._files.write(batch.chunk, self.capture.processes, self.capture.stacks.catalog)

    def close(self) -> None:
        self._thread.shutdown()
