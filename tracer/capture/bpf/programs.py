"""The probes and their maps, in the kernel."""

import contextlib
import mmap
import os
import struct
from collections.abc import Collection, Iterable, Sequence

from probes import layouts
from probes.layouts import Stage
from symbolizer.elf import ElfFile
from tracer.capture.bpf import bytecode, syscall
from tracer.capture.bpf.compiler import compiled_probes
from tracer.capture.options import DEFAULT_RING_BYTES
from tracer.model.errors import Failure
from tracer.target import arch

DETAIL_RING_BYTES = 32 << 20
UPROBE_PROGRAMS = (
    "on_allocator",
    "on_code_free",
    "on_op",
    "on_tensor",
    "uprobe_inputs",
    "on_loader",
    "uprobe_unwind",
    "uprobe_codes",
    "uprobe_raw_key",
)
TRACEPOINTS = {
    "on_fork": "sched_process_fork",
    "on_exec": "sched_process_exec",
    "on_exit": "sched_process_exit",
}

# By the option that needs them. Leaving the others out halves the time of the first compile.
OPTIONAL_PROGRAMS = {
    "ops": ("on_op",),
    "tensors": ("on_tensor", "uprobe_inputs"),
    "cpu_hertz": ("on_sample", "sample_unwind", "sample_codes"),
}
_STACK_STAGES = (Stage.UNWIND, Stage.CODES, Stage.RAW_KEY)
_CAP_SYS_PTRACE = 19


def require_root() -> None:
    """Or another user who has been given the capability that everything needs."""
    with open("/proc/self/status", "rb") as status:
        capabilities = next(int(line.split()[1], 16) for line in status if line.startswith(b"CapEff:"))
    if os.geteuid() != 0 and not capabilities >> _CAP_SYS_PTRACE & 1:
        raise Failure("looking into another process needs root", "Run the same command with sudo.")


class Programs:
    def __init__(self, ring_bytes: int = DEFAULT_RING_BYTES, left_out: Collection[str] = ()) -> None:
        arch.require_supported()
        syscall.require_bpf()
        self._compiled = compiled_probes(left_out)
        self._loaded: dict[str, int] = {}
        self.ring_bytes = max(mmap.PAGESIZE, 1 << (ring_bytes - 1).bit_length())
        sizes = {"events": self.ring_bytes, "details": DETAIL_RING_BYTES}
        self.maps = {
            name: syscall.Map(name, kind, key_size, value_size, sizes.get(name, entries), flags)
            for name, (_, kind, key_size, value_size, entries, flags) in self._compiled.maps.items()
        }
        self.processes, self.followed = self.maps["processes"], self.maps["followed"]
        self.has_multi_links = syscall.has_sound_multi_links()
        self._uprobe_type = syscall.UPROBE_MULTI if self.has_multi_links else 0
        if not self.has_multi_links:
            syscall.require_perf_uprobes()

    def _load(self, name: str, kind: int, attach_type: int = 0) -> int:
        if name not in self._loaded:
            ours = {fields[0]: self.maps[each].descriptor for each, fields in self._compiled.maps.items()}
            code = bytecode.with_explicit_jumps(bytecode.with_maps(bytes.fromhex(self._compiled.programs[name]), ours))
            self._loaded[name] = syscall.load_program(name, kind, attach_type, code)
        return self._loaded[name]

    def _load_stages(
        self, family: str, kind: int, attach_type: int = 0, stages: Iterable[Stage] = _STACK_STAGES
    ) -> None:
        for stage in stages:
            if (name := f"{family}_{stage.name.lower()}") in self._compiled.programs:
                program = self._load(name, kind, attach_type)
                self.maps[f"{family}_stages"].set(struct.pack("I", stage), struct.pack("I", program))

    def uprobe(self, name: str) -> int:
        """Loaded at first use, as the verifier takes a while."""
        stages = {"on_allocator": _STACK_STAGES, "on_tensor": (Stage.INPUTS,)}.get(name, ())
        if name not in self._loaded:
            self._load_stages("uprobe", syscall.UPROBE_PROGRAM, self._uprobe_type, stages)
        return self._load(name, syscall.UPROBE_PROGRAM, self._uprobe_type)

    def empty_uprobe(self) -> int:
        if "empty" not in self._loaded:
            self._loaded["empty"] = syscall.load_program(
                "empty", syscall.UPROBE_PROGRAM, self._uprobe_type, syscall.EMPTY_PROGRAM
            )
        return self._loaded["empty"]

    def link(self, program: int, elf: ElfFile, pid: int, offsets: Sequence[int], cookies: Sequence[int]) -> list[int]:
        path = f"/proc/self/fd/{elf.file.fileno()}"
        if self.has_multi_links:
            return [syscall.link_uprobes(program, path, pid, offsets, cookies)]
        with contextlib.ExitStack() as undo:
            links = []
            for offset, cookie in zip(offsets, cookies, strict=True):
                links.append(syscall.link_perf_uprobe(program, path, pid, offset, cookie))
                undo.callback(os.close, links[-1])
            undo.pop_all()
        return links

    def sampler(self) -> int:
        if "on_sample" not in self._loaded:
            self._load_stages("sample", syscall.PERF_EVENT_PROGRAM)
        return self._load("on_sample", syscall.PERF_EVENT_PROGRAM)

    def link_lifecycle(self) -> list[int]:
        return [
            syscall.link_tracepoint(self._load(name, syscall.TRACEPOINT_PROGRAM), tracepoint)
            for name, tracepoint in TRACEPOINTS.items()
        ]

    def counters(self) -> dict[layouts.Counter, int]:
        return {
            counter: int.from_bytes(self.maps["counters"].get(struct.pack("I", counter)) or b"", "little")
            for counter in layouts.Counter
        }

    def close(self) -> None:
        for descriptor in (*self._loaded.values(), *(each.descriptor for each in self.maps.values())):
            os.close(descriptor)
