"""Everything that is particular to x86-64."""

import functools
from typing import Any

import capstone

from tracer.target.arch.instruction import Entry, Flow, Instruction

ELF_MACHINE = "EM_X86_64"
SYS_BPF = 321

# pthread_self() is the FS base, in glibc and in musl.
THREAD_POINTER_FIELD = "thread.fsbase"

BPF_PRELUDE = """
struct pt_regs {
    unsigned long r15, r14, r13, r12, bp, bx, r11, r10, r9, r8, ax, cx, dx, si, di;
    unsigned long orig_ax, ip, cs, flags, sp, ss;
};
#define ARGUMENT_1(regs) ((regs)->di)
#define ARGUMENT_2(regs) ((regs)->si)
#define ARGUMENT_3(regs) ((regs)->dx)
#define ARGUMENT_4(regs) ((regs)->cx)
#define ARGUMENT_5(regs) ((regs)->r8)
#define STACK_POINTER(regs) ((regs)->sp)
#define RETURN_ADDRESS(regs, entry_sp) user_word(entry_sp)
"""

_ARGUMENTS = (
    {"rdi", "edi", "di", "dil"},
    {"rsi", "esi", "si", "sil"},
    {"rdx", "edx", "dx", "dl", "dh"},
    {"rcx", "ecx", "cx", "cl", "ch"},
    {"r8", "r8d", "r8w", "r8b"},
)
# Never widen this to vector instructions: some kernels mistake a VEX opcode for a branch.
_SAFE_TO_STEP = {"endbr64", "mov", "lea", "sub", "add", "test", "cmp", "xor"}
_FLOWS = {"ret": Flow.RETURN, "repz ret": Flow.RETURN, "ud2": Flow.TRAP, "int3": Flow.TRAP, "hlt": Flow.TRAP}


@functools.cache
def _disassembler(detail: bool) -> Any:
    disassembler = capstone.Cs(capstone.CS_ARCH_X86, capstone.CS_MODE_64)
    disassembler.detail = detail
    return disassembler


def _is_emulated(code: bytes) -> bool:
    """By opcode and without prefixes, as branch_setup_xol_ops and push_setup_xol_ops accept them."""
    first = code[0]
    if len(code) == 1:
        return 0x50 <= first <= 0x57 and first != 0x54
    return (
        first in (0xE8, 0xE9, 0xEB)
        or 0x70 <= first <= 0x7F
        or (first == 0x0F and 0x80 <= code[1] <= 0x8F)
        or (first == 0x41 and 0x50 <= code[1] <= 0x57)
    )


def decode(code: bytes, start: int) -> list[Instruction]:
    """Instructions from a function's first byte on, as far as they can be decoded."""
    instructions = []
    for address, size, mnemonic, operands in _disassembler(False).disasm_lite(code, start):
        flow, target, emulated = _FLOWS.get(mnemonic, Flow.NEXT), None, False
        if mnemonic[0] == "j" or mnemonic.endswith(("call", " jmp")):
            calls = mnemonic.endswith("call")
            if operands[:1].isdigit():
                target = int(operands, 0)
                flow = Flow.CALL if calls else Flow.JUMP if mnemonic.endswith("jmp") else Flow.BRANCH
                emulated = _is_emulated(code[address - start : address - start + size])
            elif calls:
                # A call through the GOT has one fixed callee, like a call through the PLT.
                flow = Flow.CALL if "[rip" in operands else Flow.INDIRECT_CALL
            else:
                flow = Flow.INDIRECT_JUMP
        elif mnemonic == "lea" and "[rip" in operands:
            end = address - start + size
            target = address + size + int.from_bytes(code[end - 4 : end], "little", signed=True)
        instructions.append(Instruction(address, size, flow, emulated, target))
    return instructions


def find_entry(code: bytes, start: int, arguments: int) -> Entry | None:
    """The first emulated instruction before any argument changes, else a first one that is safe to step."""
    needed = set().union(*_ARGUMENTS[:arguments])
    if code and _is_emulated(code[:2] if code[0] in (0x41, 0x0F) else code[:1]):
        return Entry(start, 0, True)
    pushed, fallback = 0, None
    for instruction in _disassembler(True).disasm(code[:96], start):
        if _is_emulated(bytes(instruction.bytes)):
            return Entry(instruction.address, pushed, True)
        if instruction.address == start and instruction.mnemonic in _SAFE_TO_STEP:
            fallback = Entry(start, 0, False)
        written = {instruction.reg_name(register) for register in instruction.regs_access()[1]}
        if instruction.mnemonic == "sub" and instruction.op_str.startswith(("rsp, 0x", "rsp, 8")):
            pushed += int(instruction.op_str[5:], 0)
        elif written & (needed | {"rsp"}) or instruction.group(capstone.CS_GRP_JUMP):
            break
    return fallback
