"""The compiled and loaded probes, with their maps."""

import mmap
import os
import struct
from typing import Any

import probes
from probes import layouts
from tracer.capture import bcc_loader, btf, kernel
from tracer.model.errors import Failure
from tracer.target import arch

DEFAULT_RING_BYTES = 32 << 20
DETAIL_RING_BYTES = 16 << 20
TRACEPOINTS = {
    "on_fork": "sched_process_fork",
    "on_exec": "sched_process_exec",
    "on_exit": "sched_process_exit",
}


def require_root() -> None:
    if os.geteuid() != 0:
        raise Failure("looking into another process needs root", "Run the same command with sudo.")


class Programs:
    def __init__(self, ring_bytes: int = DEFAULT_RING_BYTES) -> None:
        arch.require_supported()
        self._bcc = bcc_loader.load()
        kernel.require_bpf()
        self.ring_bytes = max(mmap.PAGESIZE, 1 << (ring_bytes - 1).bit_length())
        settings = btf.kernel_offsets(self._bcc.lib) | {
            "EVENT_PAGES": self.ring_bytes // mmap.PAGESIZE,
            "DETAIL_PAGES": DETAIL_RING_BYTES // mmap.PAGESIZE,
            "OUR_PID_NAMESPACE": os.stat("/proc/self/ns/pid").st_ino,
        }
        self._module = self._compile(probes.source(arch.host.BPF_PRELUDE, settings))
        self.processes = self._map("processes", 4, layouts.PROCESS.itemsize)
        self.followed = self._map("followed", 4, 4)
        self.announced = self._map("announced", 8, 1)
        self.codes = self._map("codes", layouts.CODE_KEY.itemsize, 1)
        self.lost_frees = self._map("lost_frees", layouts.BLOCK.itemsize, layouts.LOST_FREE.itemsize)
        self._counters = self._map("counters", 4, 8)
        kernel.require_sound_uprobes(self.uprobe("on_code_free"))

    def _compile(self, text: str) -> Any:
        flags = ["-w", f"-DHOST_PAGE_SIZE={mmap.PAGESIZE}"]
        earlier = os.environ.get("BCC_KERNEL_SOURCE")
        os.environ["BCC_KERNEL_SOURCE"] = str(probes.KERNEL_TREE)
        try:
            with bcc_loader.explained("compile the probes"):
                return self._bcc.BPF(text=text.encode(), cflags=flags)
        finally:
            # A command that we start inherits the environment.
            del os.environ["BCC_KERNEL_SOURCE"]
            if earlier is not None:
                os.environ["BCC_KERNEL_SOURCE"] = earlier

    def descriptor(self, map_name: str) -> int:
        return int(self._bcc.lib.bpf_table_fd(self._module.module, map_name.encode()))

    def _map(self, name: str, key_size: int, value_size: int) -> kernel.Map:
        return kernel.Map(self.descriptor(name), key_size, value_size)

    def _load(self, name: str, kind: int, attach_type: int = -1) -> int:
        with bcc_loader.explained(f"load {name} into the kernel"):
            return int(self._module.load_func(name.encode(), kind, attach_type=attach_type).fd)

    def uprobe(self, name: str) -> int:
        """Loaded at first use, as the verifier takes a while."""
        return self._load(name, self._bcc.BPF.KPROBE, kernel.UPROBE_MULTI)

    def link_lifecycle(self) -> list[int]:
        return [
            kernel.link_tracepoint(self._load(name, self._bcc.BPF.RAW_TRACEPOINT), tracepoint)
            for name, tracepoint in TRACEPOINTS.items()
        ]

    def counters(self) -> dict[layouts.Counter, int]:
        return {
            counter: int.from_bytes(self._counters.get(struct.pack("I", counter)) or b"", "little")
            for counter in layouts.Counter
        }
