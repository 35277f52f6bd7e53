"""The probes, the processes that have them and the collector: what `record`, `top` and `agent` have in common."""

import contextlib
import platform
import resource
import select
import time
from collections.abc import Callable, Iterator
from typing import Self

from tracer.capture.bpf.programs import OPTIONAL_PROGRAMS, Programs
from tracer.capture.collector import Collector
from tracer.capture.options import Options
from tracer.capture.processes.attachment import close_links
from tracer.capture.processes.tree import Tree
from tracer.model.definitions import Definitions, Recording
from tracer.model.tables import Chunk


class Session:
    def __init__(self, options: Options, say: Callable[[str], None]) -> None:
        left_out = [
            name for option, names in OPTIONAL_PROGRAMS.items() if not getattr(options, option) for name in names
        ]
        self.programs = Programs(options.ring_bytes, left_out)
        # Now, and not in the gap between an import of torch and its probes.
        wanted = {"on_allocator": options.memory, "on_op": options.ops, "on_tensor": options.tensors}
        for program in filter(wanted.get, wanted):
            self.programs.uprobe(program)
        facts = ("memory", "ops", "tensors", "native", "cpu_hertz", "sample_bytes", "budget")
        self.recording = Recording(host=platform.node(), kernel=platform.release())
        for name in facts:
            setattr(self.recording, name, getattr(options, name))
        self.definitions = Definitions(self.recording)
        self.collector = Collector(self.programs, self.definitions, options, say)
        self.tree = Tree(self.programs, self.collector, options)
        self.cleanup = contextlib.ExitStack()
        self._notices = select.poll()
        self._notices.register(self.collector.details.ring.descriptor, select.POLLIN)

    def __enter__(self) -> Self:
        # Each process takes about ten descriptors.
        most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
        self.cleanup.callback(self.programs.close)
        self.cleanup.callback(close_links, self.programs.link_lifecycle())
        self.cleanup.callback(self.tree.close)
        self.cleanup.callback(self.collector.close)
        return self

    def __exit__(self, *_: object) -> None:
        self.cleanup.close()

    @property
    def is_filling(self) -> bool:
        ring = self.collector.ring
        return ring.pending >= self.collector.batch_events or ring.pending_bytes > ring.size // 4

    def wait(self, seconds: float) -> None:
        """Or less, if the kernel has news or a window is due to open."""
        governors = self.collector.budget.governors.values() if self.collector.budget else ()
        due = [(each.opens_ns - time.monotonic_ns()) / 1e9 for each in governors if each.opens_ns]
        self._notices.poll(1000 * min([seconds, *(wait for wait in due if wait > 0)]))

    def chunks(self, last: bool = False) -> Iterator[Chunk]:
        """Each must be used before the next is asked for, as processes that have ended are then forgotten."""
        if not last:
            self.tree.renew_stale_stacks()
        return self.collector.chunks(last)
