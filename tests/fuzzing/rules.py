"""Unwind rules, from .eh_frame to the packed form and the unwinder. An input is an architecture, a CIE and an FDE."""

import contextlib
import io
import struct

from symbolizer.cfi import UnwindTable
from symbolizer.elf import BadElf, ElfFile
from symbolizer.unwind import Position, StackCopy, Unwinder
from tracer.target.arch import arm64, x86_64

FUNCTION = 0x1000
X86_64_CIE = bytes.fromhex("01 7a5200 01 78 10 01 03 0c0708 9001")
ARM64_CIE = bytes.fromhex("01 7a5200 04 78 1e 01 03 0c1f00")
_TABLE, _SIZE = 176, 2048
_STACK = StackCopy(0x7000_0000, struct.pack("<2Q", 0x7000_0040, FUNCTION + 9) * 32)


def _file(body):
    header = struct.pack("<6s10xHHI8xQ12xHHH6x", b"\x7fELF\x02\x01", 3, 0, 1, 64, 64, 56, 2)
    segments = [(1, 5, 0, 0, 0, _SIZE, _SIZE, 8), (0x6474E550, 4, _TABLE, _TABLE, _TABLE, 20, 20, 4)]
    headers = header + b"".join(struct.pack("<II6Q", *segment) for segment in segments)
    return io.BytesIO((headers + body).ljust(_SIZE, b"\0"))


_ELF = ElfFile(_file(b""), "made up")


def function(operations):
    """Returns an FDE that covers 256 bytes at FUNCTION, and fits either CIE above."""
    return struct.pack("<IIB", FUNCTION, 256, 0) + operations


def table_of(architecture, cie, fde):
    """Returns a table that is valid until the next call. All share one ElfFile, as parsing its headers is slow."""
    common = struct.pack("<II", len(cie) + 4, 0) + cie
    index = b"\x01\x1b\x03\x3b" + struct.pack("<iIii", 0, 1, FUNCTION - _TABLE, 20 + len(common))
    _ELF.file = _file(index + common + struct.pack("<II", len(fde) + 4, len(common) + 4) + fde)
    return UnwindTable(_ELF, architecture.DWARF_REGISTERS)


def seeds():
    examples = [
        (0, X86_64_CIE, "41 0e10 8602 43 0d06 0a 44 0c0708 41 0b 2e10"),
        (0, X86_64_CIE, "44 10060276 00 0f03767806"),
        (0, X86_64_CIE, "0f0b 77088000 3f1a 3b2a 3324 22"),
        (1, ARM64_CIE, "41 2d 41 0e20 9d04 9e03 41 0d1d 0a 42 de dd 0c1f00 41 0b 071e"),
    ]
    return [bytes([kind, len(cie)]) + cie + function(bytes.fromhex(text)) for kind, cie, text in examples]


def check(data):
    # The first byte chooses the architecture, and the second is the CIE's length. A missing byte sums to 0.
    architecture, split = (x86_64, arm64)[sum(data[:1]) % 2], 2 + sum(data[1:2])
    table = table_of(architecture, data[2:split], data[split:])
    with contextlib.suppress(BadElf):
        for address in (FUNCTION, FUNCTION + 8, FUNCTION + 200):
            if found := table.function_at(address):
                assert found[0] <= address < sum(found)
            assert 0 < architecture.pack_rule(table.rule_at(address)) < 1 << 32
        unwinder = Unwinder(_STACK, architecture.DWARF_REGISTERS, table.rule_at)
        start = Position(FUNCTION + 8, _STACK.start, _STACK.start + 16, FUNCTION + 9)
        assert len(unwinder.unwind(start, 4).frames) <= 4
        unwinder.resume_by_scanning(start, lambda _: data[0] > 250, 4)
