"""Gives each distinct frame, stack, name and signature one number, and maps the kernel's keys to those numbers."""

import dataclasses

import numpy as np
from numpy.typing import NDArray

from tracer.model.codes import Domain
from tracer.model.definitions import COLLECTOR, NO_STACK, Definitions, Frame, Signature, Stack

# Keys die with their processes and code objects, and the kernel does not say which.
MAX_KEYS = 200_000
MAX_SIGNATURES = 100_000
MAX_STACKS = 250_000


class Catalog:
    def __init__(self, definitions: Definitions) -> None:
        self._definitions = definitions
        self._frames: dict[Frame, int] = {}
        self._stacks = {stack: number for number, stack in enumerate(definitions.stacks)}
        self._signatures: dict[Signature, int] = {}
        self._names: dict[str, int] = {}
        self.is_cut = bytearray(len(definitions.stacks))
        self.is_scanned = bytearray(len(definitions.stacks))
        self.keys: dict[int, int] = {}
        self.chain_keys: dict[int, int] = {}  # These outlast the others, as an op that is open goes on using its key.
        self._retired_keys: dict[int, int] = {}

    def frame(self, frame: Frame) -> int:
        # Hashing takes most of the time here, so it is done once.
        number = self._frames.setdefault(frame, len(self._definitions.frames))
        if number == len(self._definitions.frames):
            self._definitions.frames.append(frame)
        return number

    def stack(self, stack: Stack) -> int:
        number = self._stacks.setdefault(stack, len(self._definitions.stacks))
        if number == len(self._definitions.stacks):
            self._definitions.stacks.append(stack)
            self.is_cut.append(stack.cut)
            self.is_scanned.append(stack.scanned)
        return number

    def has_room_for(self, stack: Stack) -> bool:
        return len(self._stacks) < MAX_STACKS or stack in self._stacks

    def in_domain(self, number: int, domain: Domain, kind: str | None = None, is_guess: bool = False) -> int:
        """Numbers a copy of a stack, for blocks of one type that are no tensors."""
        stack = self._definitions.stacks[number]
        return self.stack(dataclasses.replace(stack, domain=int(domain), type=kind, is_guess=is_guess))

    def in_collector(self, number: int) -> int:
        """Numbers a copy of a stack that has Python's cyclic collector as its innermost frame."""
        stack = self._definitions.stacks[number]
        return self.stack(dataclasses.replace(stack, frames=(self.frame(COLLECTOR), *stack.frames), ops=(), node=None))

    def name(self, name: str) -> int:
        if name not in self._names:
            self._names[name] = len(self._definitions.names)
            self._definitions.names.append(name)
        return self._names[name]

    def signature(self, signature: Signature) -> int:
        """Numbers a signature, or returns 0 once there are too many, as when a job's shapes never repeat."""
        if signature not in self._signatures and len(self._signatures) < MAX_SIGNATURES:
            self._signatures[signature] = len(self._definitions.signatures)
            self._definitions.signatures.append(signature)
        return self._signatures.get(signature, 0)

    def look_up(self, keys: NDArray[np.uint64]) -> NDArray[np.uint32]:
        distinct = np.unique(keys) if keys.any() else keys[:1]
        numbers = [self.keys.get(key) or self._retired_keys.get(key, NO_STACK) for key in distinct.tolist()]
        return np.array(numbers, np.uint32)[np.searchsorted(distinct, keys)]

    def retire_keys(self) -> None:
        """Retires the keys that the kernel has been made to forget. Events in flight may still use them."""
        self.keys, self._retired_keys = dict(self.chain_keys), self.keys
