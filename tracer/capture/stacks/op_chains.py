"""The names of ops, and the chains in which they nest."""

import struct
from collections.abc import Iterator

import numpy as np

from probes import layouts
from symbolizer.elf import ElfFile
from tracer.capture.bpf.syscall import Map
from tracer.target.arch import host
from tracer.target.image import ProbedFile
from tracer.target.probing.op_arguments import Plan
from tracer.target.probing.ops import NODE

UNKNOWN_OP = "[unknown]"
# torch.profiler leaves these out (c10::ObservedOperators), so that the counts of the two agree.
UNOBSERVED = frozenset(
    [f"aten::{name}" for name in ("size", "is_leaf", "output_nr", "_version", "is_complex")]
    + [f"profiler::_record_function_{name}" for name in ("enter", "enter_new", "exit")]
    + [NODE]
)


def _packed(plan: Plan) -> bytes:
    on_stack = any(word + 1 >= host.ARGUMENT_REGISTERS for _, word, _ in plan.tensors)
    known = layouts.PLAN_USES_STACK if on_stack else layouts.PLAN_IN_REGISTERS
    entries = b"".join(bytes([*entry, 0]) for entry in plan.tensors)
    return (struct.pack("HBB", known, plan.arguments, len(plan.tensors)) + entries).ljust(layouts.PLAN.itemsize, b"\0")


class OpChains:
    def __init__(self, plans: Map, marked_ops: Map) -> None:
        self._plans = plans
        self._marked_ops = marked_ops
        self._marked_files: list[ElfFile] = []
        self._names = [UNKNOWN_OP]
        self._numbers: dict[tuple[str | None, Plan | None], int] = {(None, None): layouts.BOXED_OP}
        self._chains: dict[int, tuple[str, ...]] = {layouts.NO_CHAIN: ()}
        self.unobserved: set[int] = set()

    def number(self, name: str | None, plan: Plan | None = None) -> int:
        """What a probe's cookie calls the op. Overloads that take their tensors differently each have one."""
        if (name, plan) not in self._numbers:
            number = self._numbers[name, plan] = len(self._names)
            self._names.append(name or UNKNOWN_OP)
            if plan and number < layouts.MAX_OPS:
                self._plans.set(struct.pack("I", number), _packed(plan))
        return self._numbers[name, plan]

    def mark(self, file: ProbedFile) -> int:
        """Tells the kernel which op returns where in a library, and gives the library's number."""
        if file.elf not in self._marked_files:
            for distance, name in file.marked_ops:
                key = struct.pack("iI", distance, len(self._marked_files))
                self._marked_ops.set(key, struct.pack("I", self.number(name)))
            self._marked_files.append(file.elf)
        return self._marked_files.index(file.elf)

    def learn(self, data: bytes) -> int:
        _, op, key, parent, text = np.frombuffer(data, layouts.CHAIN, 1)[0].item()
        name = text.partition(b"\0")[0].decode(errors="replace") if op == layouts.BOXED_OP else self._names[op]
        if name in UNOBSERVED:
            self.unobserved.add(key)
        self._chains[key] = self[parent] if name in UNOBSERVED else (*self[parent], name)
        return int(key)

    def __getitem__(self, key: int) -> tuple[str, ...]:
        return self._chains.get(key, (UNKNOWN_OP,))

    def __iter__(self) -> Iterator[int]:
        return iter(self._chains)
