"""Reads the ring of things that are sent once, and makes definitions of them."""

import os
import struct
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from probes import layouts
from probes.layouts import Detail
from tracer.capture.bpf.programs import DETAIL_RING_BYTES, Programs
from tracer.capture.bpf.ring import DetailRing
from tracer.capture.sources.tensors.signatures import read_signature
from tracer.capture.stacks.catalog import MAX_KEYS, Catalog
from tracer.capture.stacks.merge import Unmixed, mix
from tracer.capture.stacks.module_names import ModuleNames
from tracer.capture.stacks.native import NativeStack, NativeStacks, RawStack
from tracer.capture.stacks.op_chains import OpChains
from tracer.capture.stacks.python import PythonStacks
from tracer.capture.stacks.symbols import NativeFrames
from tracer.model.definitions import Definitions, Stack
from tracer.target.image import Image
from tracer.target.process.live import LiveProcess
from tracer.target.process.modules import AddressSpace, Modules

_MAX_UNMIXED = 2000


@dataclass
class _Readers:
    python: PythonStacks | None
    native: NativeStacks | None


class Details:
    def __init__(
        self, programs: Programs, definitions: Definitions, debug_folders: Sequence[str], warn: Callable[[str], None]
    ) -> None:
        self._programs = programs
        self._definitions = definitions
        self._readers: dict[int, _Readers] = {}
        self._modules = Modules(warn)
        self._raw: dict[int, RawStack] = {}
        self._unmixed: dict[int, Unmixed] = {}
        self.ring = DetailRing(programs.maps["details"].descriptor, DETAIL_RING_BYTES)
        self.catalog = Catalog(definitions)
        self.native_frames = NativeFrames(definitions, self.catalog, debug_folders)
        self.chains = OpChains(programs.maps["plans"], programs.maps["marked_ops"])
        self.module_names = ModuleNames(definitions)
        self.lifecycle: list[bytes] = []
        self._name_chain(layouts.UNKNOWN_CHAIN)

    def begin_process(self, number: int, process: LiveProcess, image: Image) -> None:
        readers = self._readers[number] = _Readers(None, None)
        if image.python:
            readers.python = PythonStacks(process, image.python, image.c10.elf.path, self.catalog)
            self.native_frames.interpreters.add(image.python.mapping.path)
        if self._definitions.recording.native:
            readers.native = NativeStacks(self._programs, number, AddressSpace(process, self._modules))
            readers.native.refresh_filter()

    def has_replaced_code(self, number: int) -> bool:
        """For a process whose loader has no probe."""
        native = self._readers[number].native
        return bool(native and native.space.reread(replace=True))

    def forget_codes(self, number: int) -> None:
        """The kernel then sends each anew."""
        python = self._readers[number].python
        for address in python.codes if python else ():
            self._programs.maps["codes"].delete(np.array((address, number), layouts.CODE_KEY).tobytes())

    def forget_process(self, number: int) -> None:
        self.forget_codes(number)
        readers = self._readers.pop(number)
        if readers.native:
            readers.native.close()
        self.module_names.forget(number)
        threads = self._definitions.threads
        for key in [key for key in threads if key[0] == number]:
            del threads[key]

    def drain(self) -> None:
        for record in self.ring.records():
            kind, process, sender = struct.unpack_from("IIQ", record)
            if kind == Detail.NATIVE:
                self._raw[sender] = RawStack(record)
            elif kind == Detail.STACK_PAGE:
                self._raw[sender].pages.append(record)
            elif kind == Detail.STACK:
                self._learn_stack(record, self._raw.pop(sender))
            elif kind == Detail.CHAIN:
                self._name_chain(self.chains.learn(record))
            elif kind == Detail.SIGNATURE:
                key, signature = read_signature(record)
                self.catalog.keys[key] = self.catalog.signature(signature)
            elif kind == Detail.THREAD:
                _, _, tid, name = np.frombuffer(record, layouts.THREAD, 1)[0].item()
                self._definitions.threads[process, tid] = name.decode(errors="replace")
            elif kind not in (Detail.CODE, Detail.LIBRARY):
                self.lifecycle.append(record)
            elif readers := self._readers.get(process):
                if kind == Detail.CODE and readers.python:
                    readers.python.learn_code(record)
                elif kind == Detail.LIBRARY and readers.native:
                    _, _, bias, dynamic, name = np.frombuffer(record, layouts.LIBRARY, 1)[0].item()
                    readers.native.space.loaded(os.fsdecode(name.partition(b"\0")[0]), bias, dynamic)

    def _name_chain(self, key: int) -> None:
        self.catalog.keys[key] = self.catalog.stack(Stack(ops=self.chains[key]))

    def _learn_stack(self, record: bytes, raw: RawStack) -> None:
        header = np.frombuffer(record, layouts.STACK, 1)[0]
        readers = self._readers.get(int(header["process"]), _Readers(None, None))
        frames = np.frombuffer(record, layouts.PYTHON_FRAME, header["python_frames"], layouts.STACK.itemsize)
        self._unmixed[int(header["key"])] = Unmixed(
            readers.python.runs(frames.tolist()) if readers.python else [],
            readers.native.complete(raw) if readers.native else NativeStack(),
            self.chains[int(header["chain"])] if header["has_ops"] else None,
            bool(header["cut"]),
            bool(header["borrowed"]),
            self.module_names.number(int(header["process"]), int(header["module"])),
        )
        if readers.python and readers.python.is_data_worker and int(header["process"]) in self._definitions.processes:
            self._definitions.processes[int(header["process"])].role = "worker"
        if len(self._unmixed) > _MAX_UNMIXED:
            self.define_stacks()

    def define_stacks(self) -> None:
        """In one batch, and only when events need them, so that the kernel gets its rules first."""
        unmixed, self._unmixed = self._unmixed, {}
        self.native_frames.learn(frame[:2] for stack in unmixed.values() for frame in stack.native.frames)
        for key, stack in unmixed.items():
            self.catalog.keys[key] = self.catalog.stack(mix(stack, self.native_frames.known))
        self.native_frames.apply_answers()
        self.native_frames.release_idle_workers()

    def bound_keys(self) -> None:
        """Call this when the events ring is empty. Stacks that are still in use will be sent again."""
        if len(self.catalog.keys) > MAX_KEYS:
            for key in list(self._programs.maps["announced"]):
                self._programs.maps["announced"].delete(key)
            self.catalog.retire_keys()
            for chain in self.chains:
                self._name_chain(chain)

    def close(self) -> None:
        self.native_frames.close()
        self._modules.close()
