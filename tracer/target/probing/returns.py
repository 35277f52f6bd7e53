"""Finds the instructions by which a function returns, to read its result there without a uretprobe."""

from symbolizer.cfi import UnwindTable
from symbolizer.elf import ElfFile
from tracer.target.arch import host
from tracer.target.arch.instruction import Flow, Instruction

_MAX_FUNCTION_BYTES = 1 << 17
_MOST_PARTS = 8


class Functions:
    """Decodes the functions of one file, whose bounds it takes from the unwind tables."""

    def __init__(self, elf: ElfFile) -> None:
        self.elf = elf
        self._table = UnwindTable(elf, host.DWARF_REGISTERS)

    def around(self, address: int) -> list[Instruction]:
        start, size = self._table.function_at(address) or (0, 0)
        return host.decode(self.elf.read_at(start, size), start) if 0 < size <= _MAX_FUNCTION_BYTES else []

    def returns(self, address: int) -> list[int]:
        """Follows jumps into a cold part or a tail call. If any return cannot be probed, it finds none."""
        found, waiting, seen, parts = list[Instruction](), [address], set[int](), 0
        while waiting:
            if (target := waiting.pop()) in seen:
                continue
            instructions, parts = self.around(target), parts + 1
            flows = {each.flow for each in instructions}
            # A tail call through the PLT returns from another file.
            if not flows or parts > _MOST_PARTS or (Flow.INDIRECT_JUMP in flows and Flow.RETURN not in flows):
                return []
            seen.update(each.address for each in instructions)
            waiting += (each.target for each in instructions if each.flow in (Flow.JUMP, Flow.BRANCH) and each.target)
            found += (each for each in instructions if each.flow is Flow.RETURN)
        are_plain = all(host.is_plain_return(self.elf.read_at(each.address, each.size)) for each in found)
        return sorted({each.address for each in found}) if are_plain else []
