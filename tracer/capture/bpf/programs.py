"""Loads the programs of a recording in the kernel, with their maps and rings."""

import contextlib
import mmap
import os
import struct
from collections.abc import Iterable, Sequence

from probes.assembly import Assembly
from probes.layouts import Stage
from symbolizer.elf import ElfFile
from tracer.capture.bpf import bytecode, syscall
from tracer.capture.bpf.compiler import compiled_probes
from tracer.capture.bpf.ring import DetailRing, EventRing
from tracer.failures import Failure
from tracer.target import arch

_DETAIL_RING_BYTES = 32 << 20
_TRACEPOINTS = {"on_fork": "sched_process_fork", "on_exec": "sched_process_exec", "on_exit": "sched_process_exit"}
_CAP_SYS_PTRACE = 19


def require_root() -> None:
    """Refuses a user who is not root, unless they have the capability that everything needs."""
    with open("/proc/self/status", "rb") as status:
        capabilities = next(int(line.split()[1], 16) for line in status if line.startswith(b"CapEff:"))
    if os.geteuid() != 0 and not capabilities >> _CAP_SYS_PTRACE & 1:
        raise Failure("looking into another process needs root", "Run the same command with sudo.")


class Programs:
    """All are loaded at once, and not in the gap between an import of torch and its probes."""

    def __init__(self, assembly: Assembly, ring_bytes: int) -> None:
        arch.require_supported()
        syscall.require_bpf()
        self.assembly = assembly
        self._compiled = compiled_probes(assembly)
        sizes = {"events": max(mmap.PAGESIZE, 1 << (ring_bytes - 1).bit_length()), "details": _DETAIL_RING_BYTES}
        self.maps = {
            name: syscall.Map(name, kind, key_size, value_size, sizes.get(name, entries), flags)
            for name, (_, kind, key_size, value_size, entries, flags) in self._compiled.maps.items()
        }
        self.events = EventRing.of_map(self.maps["events"].descriptor, sizes["events"])
        self.details = DetailRing.of_map(self.maps["details"].descriptor, sizes["details"])
        self.has_multi_links = syscall.has_sound_multi_links()
        if not self.has_multi_links:
            syscall.require_perf_uprobes()
        uprobe = syscall.UPROBE_PROGRAM, syscall.UPROBE_MULTI if self.has_multi_links else 0
        self.loaded = {"empty": syscall.load_program("empty", *uprobe, syscall.EMPTY_PROGRAM)}
        for part in assembly.wanted:
            self._load(part.uprobes, *uprobe)
            self._load(part.clock_programs, syscall.PERF_EVENT_PROGRAM)
        self._load(_TRACEPOINTS, syscall.TRACEPOINT_PROGRAM)

    def _load(self, names: Iterable[str], kind: int, attach_type: int = 0) -> None:
        ours = {fields[0]: self.maps[each].descriptor for each, fields in self._compiled.maps.items()}
        for name in names:
            code = bytecode.with_explicit_jumps(bytecode.with_maps(bytes.fromhex(self._compiled.programs[name]), ours))
            self.loaded[name] = syscall.load_program(name, kind, attach_type, code)
            family, _, stage = name.partition("_")
            if table := self.maps.get(f"{family}_stages"):
                table.set(struct.pack("I", Stage[stage.upper()]), struct.pack("I", self.loaded[name]))

    def link(self, name: str, elf: ElfFile, pid: int, offsets: Sequence[int], cookies: Sequence[int]) -> list[int]:
        program, path = self.loaded[name], f"/proc/self/fd/{elf.file.fileno()}"
        if self.has_multi_links:
            return [syscall.link_uprobes(program, path, pid, offsets, cookies)]
        with contextlib.ExitStack() as undo:
            links = []
            for offset, cookie in zip(offsets, cookies, strict=True):
                links.append(syscall.link_perf_uprobe(program, path, pid, offset, cookie))
                undo.callback(os.close, links[-1])
            undo.pop_all()
        return links

    def link_lifecycle(self) -> list[int]:
        return [syscall.link_tracepoint(self.loaded[name], tracepoint) for name, tracepoint in _TRACEPOINTS.items()]

    def close(self) -> None:
        for descriptor in (*self.loaded.values(), *(each.descriptor for each in self.maps.values())):
            os.close(descriptor)
