"""Reads the ring of things that are sent once, and makes definitions of them."""

import struct

import numpy as np

from probes import layouts
from probes.layouts import Detail
from tracer.capture.catalog import MAX_KEYS, Catalog
from tracer.capture.op_chains import OpChains
from tracer.capture.programs import DETAIL_RING_BYTES, Programs
from tracer.capture.python_stacks import PythonStacks
from tracer.capture.ring import DetailRing
from tracer.model.definitions import Definitions, Stack
from tracer.target.image import Image
from tracer.target.process import LiveProcess


class Details:
    def __init__(self, programs: Programs, definitions: Definitions) -> None:
        self._programs = programs
        self._definitions = definitions
        self._python: dict[int, PythonStacks] = {}
        self.ring = DetailRing(programs.maps["details"].descriptor, DETAIL_RING_BYTES)
        self.catalog = Catalog(definitions)
        self.chains = OpChains()
        self.lifecycle: list[bytes] = []
        self._name_chain(layouts.UNKNOWN_CHAIN)

    def begin_process(self, number: int, process: LiveProcess, image: Image) -> None:
        if image.python:
            self._python[number] = PythonStacks(process, image.python, image.c10.elf.path, self.catalog)

    def forget_process(self, number: int) -> None:
        if python := self._python.pop(number, None):
            for address in python.codes:
                self._programs.maps["codes"].delete(np.array((address, number), layouts.CODE_KEY).tobytes())
            python.close()
        threads = self._definitions.threads
        for key in [key for key in threads if key[0] == number]:
            del threads[key]

    def drain(self) -> None:
        for record in self.ring.records():
            kind, process = struct.unpack_from("II", record)
            if kind == Detail.STACK:
                self._learn_stack(record)
            elif kind == Detail.CODE:
                if process in self._python:
                    self._python[process].learn_code(record)
            elif kind == Detail.CHAIN:
                self._name_chain(self.chains.learn(record))
            elif kind == Detail.THREAD:
                _, _, tid, name = np.frombuffer(record, layouts.THREAD, 1)[0].item()
                self._definitions.threads[process, tid] = name.decode(errors="replace")
            else:
                self.lifecycle.append(record)

    def _name_chain(self, key: int) -> None:
        self.catalog.keys[key] = self.catalog.stack(Stack(ops=self.chains[key]))

    def _learn_stack(self, record: bytes) -> None:
        header = np.frombuffer(record, layouts.STACK, 1)[0]
        number = int(header["process"])
        raw = np.frombuffer(record, layouts.PYTHON_FRAME, header["python_frames"], layouts.STACK.itemsize)
        frames = tuple(self._python[number].frames(raw.tolist())) if number in self._python else ()
        ops = self.chains[int(header["chain"])] if header["has_ops"] else None
        self.catalog.keys[int(header["key"])] = self.catalog.stack(Stack(frames, ops, bool(header["cut"])))

    def bound_keys(self) -> None:
        """Call this when the events ring is empty. Stacks that are still in use will be sent again."""
        if len(self.catalog.keys) > MAX_KEYS:
            for key in list(self._programs.maps["announced"]):
                self._programs.maps["announced"].delete(key)
            self.catalog.retire_keys()
            for chain in self.chains:
                self._name_chain(chain)
