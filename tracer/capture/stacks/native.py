"""Finishes the native stacks that the kernel could not unwind, and teaches it their unwind rules."""

import struct
from dataclasses import dataclass, field

import numpy as np

from probes import layouts
from symbolizer.cfi import Base, UnwindRule
from symbolizer.elf import BadElf
from symbolizer.unwind import Position, StackCopy, Unwinder
from tracer.capture.bpf.programs import Programs
from tracer.failures import survived
from tracer.target.arch import host
from tracer.target.process.binaries import AddressSpace, Binary

_MAX_REMEMBERED = 1 << 17
_MAX_LOCATED = 256
_MAX_FILTERED_SPAN = 4 << 30


@dataclass
class RawStack:
    """Holds a NATIVE record and the pages that follow it."""

    record: bytes
    pages: list[bytes] = field(default_factory=list)

    def copy(self) -> StackCopy:
        header = layouts.PAGE_RECORD.itemsize - layouts.STACK_PAGE
        start = int(np.frombuffer(self.pages[0], layouts.PAGE_RECORD, 1)[0]["address"]) if self.pages else 0
        return StackCopy(start, b"".join(page[header:] for page in self.pages))


@dataclass(eq=False)
class NativeStack:
    # Each frame's file (None for generated code), its address there, and its stack pointer.
    frames: list[tuple[Binary | None, int, int]] = field(default_factory=list)
    cut: bool = False
    scanned: bool = False


class NativeStacks:
    def __init__(self, programs: Programs, number: int, space: AddressSpace) -> None:
        self._programs = programs
        self._key = struct.pack("I", number)
        self._taught: set[int] = set()
        self._located: dict[tuple[int, bytes], NativeStack] = {}
        self._filter_version: int | None = None
        self.space = space

    def refresh_filter(self) -> None:
        """Tells the kernel where code is, if that has changed."""
        settings = self._programs.maps["processes"].get(self._key)
        if settings is None:
            return
        process = np.frombuffer(settings, layouts.PROCESS)[0]
        # It is read ahead of the mappings, so that a library that comes in between makes the filter stale.
        version = int(process["loads"]) if process["loader_state"] else self.space.process.code_pages
        if version == self._filter_version:
            return
        self._filter_version = version
        self.space.reread()
        bits = np.zeros(8 * layouts.CODE_FILTER_BYTES, bool)
        for each in self.space.code_mappings:
            end = min(each.end, each.start + _MAX_FILTERED_SPAN)
            bits[layouts.code_filter_bits(np.arange(each.start >> 16, (end >> 16) + 1, dtype=np.uint64))] = True
        value = struct.pack("Q", version) + np.packbits(bits, bitorder="little").tobytes()
        # Without a filter, raw stacks are only sent more often.
        with survived("update the code filter", OSError):
            self._programs.maps["code_filters"].set(self._key, value)

    def _rule_at(self, pc: int, may_be_new: bool = True) -> UnwindRule:
        found = self.space.locate(pc, may_be_new)
        return found[0].rule_at(found[1]) if found else UnwindRule(Base.UNKNOWN)

    def _may_return_to(self, pc: int) -> bool:
        found = self.space.locate(pc, may_be_new=False)
        with survived("read a call site", BadElf):
            return bool(found and found[0].elf and host.calls_code_without_rules(found[0].elf.read_at(found[1] - 8, 8)))
        return False

    def _teach(self, salt: int, frames: list[tuple[int, int]], sampled: bool) -> None:
        if len(self._taught) > _MAX_REMEMBERED:
            self._taught.clear()
        for index, (pc, _) in enumerate(frames):
            key = layouts.rule_key(salt, pc)
            # The first is the one that the kernel lacked, even if it once had it.
            if index == 0 or key not in self._taught:
                packed = host.pack_rule(self._rule_at(pc))
                # Samples can afford to stay raw, and the scan needs them so.
                if packed != layouts.Base.UNKNOWN or not sampled:
                    self._programs.maps["rules"].set(struct.pack("Q", key), struct.pack("I", packed))
                    self._taught.add(key)

    def complete(self, raw: RawStack) -> NativeStack:
        """Many Python stacks share a native one, which is located once for as long as no library is unloaded."""
        header = np.frombuffer(raw.record, layouts.NATIVE_RECORD, 1)[0]
        if header["unwound"] != layouts.Unwound.WHOLE:
            return self._complete(header, raw)
        key = int(header["rule_salt"]), raw.record[layouts.NATIVE_RECORD.itemsize :]
        if (stack := self._located.get(key)) is None:
            stack = self._complete(header, raw)
            if len(self._located) >= _MAX_LOCATED:
                self._located.clear()
            if all(binary for binary, _, _ in stack.frames):
                self._located[key] = stack
        return stack

    def _complete(self, header: np.void, raw: RawStack) -> NativeStack:
        frames = np.frombuffer(
            raw.record, layouts.NATIVE_FRAME, header["frames"], layouts.NATIVE_RECORD.itemsize
        ).tolist()
        whole, callers = header["unwound"] == layouts.Unwound.WHOLE, None
        if header["unwound"] == layouts.Unwound.NEEDS_RULE:
            self.refresh_filter()
            stack, (pc, sp) = raw.copy(), frames.pop()
            start = Position(pc, sp, int(header["frame_pointer"]), int(header["link_register"]))
            room = layouts.MAX_NATIVE_FRAMES - len(frames)
            rest = Unwinder(stack, host.DWARF_REGISTERS, self._rule_at).unwind(start, room)
            frames, whole = frames + rest.frames, rest.whole
            if header["sampled"] and not whole and rest.frames and len(rest.frames) < room:
                last = start if len(rest.frames) == 1 else Position(*rest.frames[-1], start.fp)
                scanner = Unwinder(stack, host.DWARF_REGISTERS, lambda pc: self._rule_at(pc, may_be_new=False))
                callers = scanner.resume_by_scanning(last, self._may_return_to, room - len(rest.frames))
                if callers:
                    frames += callers.frames
            self._teach(int(header["rule_salt"]), rest.frames, bool(header["sampled"]))
        located = [(self.space.locate(pc) or (None, 0), sp) for pc, sp in frames]
        frames = [(binary, address, sp) for (binary, address), sp in located]
        return NativeStack(frames, not (whole or callers), bool(callers))

    def close(self) -> None:
        self._programs.maps["code_filters"].delete(self._key)
