"""arm64's instructions, sites, arguments and unwind rules. These run on any machine."""

import re
import struct

import pytest
from fuzzing.rules import ARM64_CIE, FUNCTION, function, table_of

from probes.layouts import ABOVE_STACK_POINTER
from symbolizer.cfi import Base, UnwindRule
from symbolizer.unwind import Position, StackCopy, Unwinder
from tracer.target.arch import arm64, x86_64
from tracer.target.arch.instruction import Entry, Flow, Passed, Result
from tracer.target.probing.exits import find_exits

PUSH_FRAME = 0xA9BE7BFD  # stp x29, x30, [sp, #-32]!
SET_FP = 0x910003FD  # mov x29, sp
POP_FRAME = 0xA8C27BFD  # ldp x29, x30, [sp], #32
SUB_SP_4096 = 0xD14007FF  # sub sp, sp, #1, lsl #12
SUB_SP_X12 = 0xCB2C63FF  # sub sp, sp, x12
PACIASP = 0xD503233F  # paciasp
BTI_C = 0xD503245F  # bti c
NOP = 0xD503201F  # nop
RET = 0xD65F03C0  # ret
RETAA = 0xD65F0BFF  # retaa
BLR_X4 = 0xD63F0080  # blr x4
BLRAAZ_X4 = 0xD63F089F  # blraaz x4
BR_X17 = 0xD61F0220  # br x17
BRK = 0xD4207D00  # brk #1000
SVC = 0xD4000001  # svc #0
MOV_W0 = 0x52800040  # mov w0, #2
MOV_X19_X0 = 0xAA0003F3  # mov x19, x0
STR_X0_SP_24 = 0xF9000FE0  # str x0, [sp, #24]
STR_X1_X0_POST = 0xF8008401  # str x1, [x0], #8
LDP_X2_X0 = 0xA9400262  # ldp x2, x0, [x19]
LDR_LITERAL = 0x58000049  # ldr x9, .+8
LDXR = 0x885FFC03  # ldaxr w3, [x0]
STXR = 0x8804FC03  # stlxr w4, w3, [x0]
ADRP_X4 = 0xB0000004  # adrp x4, the next page
ADD_X4 = 0x91006084  # add x4, x4, #0x18
LDR_X4 = 0xF9400C84  # ldr x4, [x4, #0x18]
MOV_X4 = 0xD2800004  # mov x4, #0
ADRP_X16 = 0xB0000010  # adrp x16, the next page
LDR_X17 = 0xF9400E11  # ldr x17, [x16, #0x18]
LDR_X1_X0_64 = 0xF9402001  # ldr x1, [x0, #64]
LDR_X1_SP_64 = 0xF94023E1  # ldr x1, [sp, #64]
CMP_X1_5 = 0xF100143F  # cmp x1, #5
START = 0x1000


def b(instructions):
    return 0x14000000 | instructions % (1 << 26)


def bl(instructions):
    return b(instructions) | 1 << 31


def cbz(instructions):
    return 0xB4000001 | instructions % (1 << 19) << 5


def tbnz(instructions):
    return 0x37000000 | instructions % (1 << 14) << 5


def b_ne(instructions):
    return 0x54000001 | instructions % (1 << 19) << 5


def bc_ne(instructions):
    return b_ne(instructions) | 16


def code(*words):
    return struct.pack(f"<{len(words)}I", *words)


def test_both_architectures_have_the_same_names():
    def macros(module):
        return set(re.findall(r"#define (\w+)", module.BPF_PRELUDE)) - {"LINK_REGISTER"}

    def public_names(module):
        ours = {name for name, value in vars(module).items() if getattr(value, "__module__", "") == module.__name__}
        return {name for name in vars(module) if name[0] != "_" and (name.isupper() or name in ours)}

    assert macros(arm64) == macros(x86_64)
    assert public_names(arm64) == public_names(x86_64) - {"BELOW_FRAME_POINTER"}


@pytest.mark.parametrize(
    ("word", "flow", "emulated", "target"),
    [
        (b(-1), Flow.JUMP, True, START - 4),
        (bl(1 << 20), Flow.CALL, True, START + (4 << 20)),
        (cbz(-3), Flow.BRANCH, True, START - 12),
        (tbnz(-3), Flow.BRANCH, True, START - 12),
        (b_ne(2), Flow.BRANCH, True, START + 8),
        (bc_ne(2), Flow.BRANCH, False, START + 8),
        (ADRP_X4, Flow.NEXT, True, None),
        (BLR_X4, Flow.INDIRECT_CALL, False, None),
        (BLRAAZ_X4, Flow.INDIRECT_CALL, False, None),
        (BR_X17, Flow.INDIRECT_JUMP, False, None),
        (RET, Flow.RETURN, False, None),
        (RETAA, Flow.RETURN, False, None),
        (BRK, Flow.TRAP, False, None),
        (SVC, Flow.NEXT, False, None),
        (LDR_LITERAL, Flow.NEXT, False, None),
        (NOP, Flow.NEXT, False, None),
    ],
)
def test_an_instruction_has_its_flow_and_target(word, flow, emulated, target):
    assert arm64.decode(code(word), START) == [(START, 4, flow, emulated, target, None)]


@pytest.mark.parametrize(
    ("between", "target"), [(NOP, 0x2018), (cbz(5), 0x2018), (PUSH_FRAME, 0x2018), (MOV_X4, None), (bl(9), None)]
)
def test_an_address_is_a_page_and_an_offset_with_no_change_between(between, target):
    assert arm64.decode(code(ADRP_X4, between, ADD_X4), START)[2].target == target


def test_calls_through_the_got_and_the_plt_have_their_slot():
    call = arm64.decode(code(ADRP_X4, LDR_X4, BLR_X4), START)[2]
    assert (call.flow, call.slot) == (Flow.CALL, 0x2018)
    assert arm64.plt_slot(code(ADRP_X16, LDR_X17, NOP, BR_X17), START) == 0x2018
    assert arm64.plt_slot(code(BTI_C, ADRP_X16, LDR_X17, NOP), START) == 0x2018
    assert arm64.plt_slot(code(ADRP_X4, LDR_X4, NOP, RET), START) is None
    assert arm64.possible_calls(code(bl(4), cbz(3), b(2), bl(2)), START, START + 16) == [START, START + 8]


def test_nothing_is_probed_between_an_exclusive_load_and_its_store():
    decoded = arm64.decode(code(LDXR, b_ne(3), STXR, cbz(-3)), START)
    assert [each.emulated for each in decoded] == [False, False, False, True]


def test_a_linkers_detour_for_the_erratum_comes_back():
    detour = code(ADRP_X4, NOP, b(5000), RET)
    assert arm64.decode(detour, 0x1FF8)[2].flow is Flow.NEXT
    assert arm64.decode(detour, 0x1F00)[2].flow is Flow.JUMP


@pytest.mark.parametrize(
    ("words", "entry"),
    [
        ([cbz(2), RET], Entry(START, 0, True)),
        ([PACIASP, PUSH_FRAME, SET_FP, MOV_X19_X0, ADRP_X4], Entry(START + 16, 32, True)),
        ([SUB_SP_4096, PUSH_FRAME, bl(9)], Entry(START + 8, 4128, True)),
        # An argument changes first: as a half, as a base that is written back, or as the second of a pair.
        ([BTI_C, PUSH_FRAME, MOV_W0, bl(9)], Entry(START + 4, 0, False)),
        ([PUSH_FRAME, STR_X1_X0_POST, bl(9)], Entry(START, 0, False)),
        ([PUSH_FRAME, LDP_X2_X0, bl(9)], Entry(START, 0, False)),
        # The stack pointer moves by an unknown amount, or the frame has gone.
        ([PUSH_FRAME, SUB_SP_X12, bl(9)], Entry(START, 0, False)),
        ([PUSH_FRAME, POP_FRAME, b(9)], Entry(START, 0, False)),
        # The branch is in a loop, or within an exclusive sequence.
        ([PUSH_FRAME, NOP, cbz(2), b(-2), RET], Entry(START, 0, False)),
        ([LDXR, b_ne(3), STXR], None),
        ([LDR_LITERAL, RET], None),
        ([bc_ne(1), RET], None),
        ([], None),
    ],
)
def test_an_entry_is_emulated_if_the_arguments_last_until_then(words, entry):
    assert arm64.find_entry(code(*words), START, 1) == entry


@pytest.mark.parametrize(
    ("words", "exits"),
    [
        ([PUSH_FRAME, BLR_X4, tbnz(2), bl(99), POP_FRAME, RET], [2]),
        # Two kernel calls, and a boxed one that joins the first.
        ([cbz(5), BLR_X4, tbnz(1), POP_FRAME, RET, cbz(4), BLR_X4, tbnz(-4), RET, bl(99), b(-8)], [2, 7]),
        # At the `ret` the op would look like its caller.
        ([PUSH_FRAME, BLR_X4, POP_FRAME, RET], []),
    ],
)
def test_each_way_out_passes_exactly_one_exit(words, exits):
    assert find_exits(arm64.decode(code(*words), START)) == [START + 4 * index for index in exits]


@pytest.mark.parametrize(
    ("words", "result"),
    [
        ([cbz(2)], Result(START, 0)),
        ([MOV_X19_X0, MOV_W0, bl(9)], Result(START + 8, 19)),
        ([STR_X0_SP_24, MOV_W0, bl(9)], Result(START + 8, ABOVE_STACK_POINTER, 24)),
        ([MOV_W0, bl(9)], None),
        ([BLR_X4, bl(9)], None),
    ],
)
def test_a_result_is_followed_to_the_first_emulated_instruction(words, result):
    assert arm64.find_result(code(*words), START) == result


POINTER, PAIR, DOUBLE = Passed(1, 0, 8), Passed(2, 0, 16), Passed(0, 1, 8)
OPTIONAL_DOUBLE, OPTIONAL_PAIR = Passed(1, 1, 16), Passed(3, 0, 24)


@pytest.mark.parametrize(
    ("before", "word"),
    [
        ([], 0),
        ([PAIR, DOUBLE], 2),
        ([OPTIONAL_DOUBLE], 2),
        ([OPTIONAL_PAIR], 1),
        ([POINTER] * 7, 7),
        ([POINTER] * 9, 9),
        ([POINTER] * 7 + [PAIR], 10),
        ([DOUBLE] * 9 + [POINTER] * 8, 9),
    ],
)
def test_a_pointer_follows_the_arguments_before_it(before, word):
    assert arm64.argument_words([*before, POINTER], returns_in_memory=True)[-1] == word


def test_a_field_is_known_by_what_it_is_compared_with():
    assert arm64.field_compared_with(code(LDR_X1_X0_64, cbz(3), CMP_X1_5), START, 5) == 64
    assert arm64.field_compared_with(code(LDR_X1_X0_64, CMP_X1_5), START, 4) is None
    assert arm64.field_compared_with(code(LDR_X1_X0_64, LDR_X1_SP_64, CMP_X1_5), START, 5) is None


def test_rules_follow_a_signed_return_address_from_the_link_register_to_the_stack_and_back():
    # paciasp; stp x29, x30, [sp, #-32]!; mov x29, sp; ldp x29, x30, [sp], #32; then the start of a thread.
    table = table_of(arm64, ARM64_CIE, function(bytes.fromhex("41 2d 41 0e20 9d04 9e03 41 0d1d 41 dedd0c1f00 41 071e")))
    assert [table.rule_at(FUNCTION + 4 * index) for index in range(6)] == [
        UnwindRule(Base.STACK_POINTER, 0, 0, 0),
        UnwindRule(Base.STACK_POINTER, 0, 0, 0),
        UnwindRule(Base.STACK_POINTER, 32, 32, 24),
        UnwindRule(Base.FRAME_POINTER, 32, 32, 24),
        UnwindRule(Base.STACK_POINTER, 0, 0, 0),
        UnwindRule(Base.OUTERMOST),
    ]


def by_the_probes_macro(name, packed):
    """The macros are arithmetic that Python reads as C does."""
    macros = re.findall(r"#define (RULE_\w+)\(rule\)(.*)", arm64.BPF_PRELUDE.replace("\\\n", ""))
    scope = {}
    for macro, body in macros:
        scope[macro] = eval(f"lambda rule: {body}", scope)
    return scope[name](packed)


@pytest.mark.parametrize(
    ("offset", "frame_pointer", "returns"),
    [(0, 0, 0), (48, 0, 0), (16, 0, 16), (496, 496, 488), (96, 96, 80), (20032, 20016, 20008), (400_000, 16, 8)],
)
def test_the_probes_read_a_rule_as_it_was_packed(offset, frame_pointer, returns):
    packed = arm64.pack_rule(UnwindRule(Base.FRAME_POINTER, offset, frame_pointer, returns))
    assert (packed & 7, packed >> 32) == (Base.FRAME_POINTER, 0)
    assert by_the_probes_macro("RULE_OFFSET", packed) == offset
    assert by_the_probes_macro("RULE_RETURN_ADDRESS", packed) == returns
    saved = by_the_probes_macro("RULE_HAS_FRAME_POINTER", packed) and by_the_probes_macro("RULE_FRAME_POINTER", packed)
    assert saved == frame_pointer


@pytest.mark.parametrize("fields", [(1 << 19, 16, 8), (20_000, 10_008, 10_000), (96, 96, 8), (32, 8, 16), (32, 8, 8)])
def test_a_rule_that_does_not_fit_is_unknown(fields):
    assert arm64.pack_rule(UnwindRule(Base.STACK_POINTER, *fields)) == Base.UNKNOWN


LEAF, NO_RULES, CALLER, THREAD_START = (number << 16 for number in range(1, 5))
SIGNATURE, SP = 0x5A << 48, 0x7000_0000
RULES = {
    LEAF: UnwindRule(Base.STACK_POINTER, 0, 0, 0),
    CALLER: UnwindRule(Base.STACK_POINTER, 48, 32, 24),
    THREAD_START: UnwindRule(Base.OUTERMOST),
}
# A frame record of code without rules, with words on either side. Then CALLER's frame, whose record is 16 bytes in.
WORDS = [0, SP + 48, SIGNATURE | CALLER + 4, 0, 0, 0, SP + 80, SIGNATURE | THREAD_START + 4, 0, 0, 0, 0]
UNWINDER = Unwinder(
    StackCopy(SP, struct.pack("<12Q", *WORDS)),
    arm64.DWARF_REGISTERS,
    lambda pc: RULES.get(pc >> 16 << 16, UnwindRule(Base.UNKNOWN)),
)
CALLERS = [(CALLER + 3, SP + 32), (THREAD_START + 3, SP + 80)]


def test_only_the_innermost_frame_returns_to_the_link_register():
    result = UNWINDER.unwind(Position(LEAF, SP + 32, SP + 48, SIGNATURE | CALLER + 4), 9)
    assert (result.frames, result.whole) == ([(LEAF, SP + 32), *CALLERS], True)
    result = UNWINDER.unwind(Position(LEAF, SP, 0, LEAF + 4), 9)
    assert (len(result.frames), result.whole) == (2, False)


@pytest.mark.parametrize("last", [Position(NO_RULES, SP + 32, SP + 48, CALLER + 4), Position(NO_RULES, SP, 0, 0)])
def test_the_callers_of_code_without_rules_are_found_by_the_link_register_or_a_frame_record(last):
    assert UNWINDER.resume_by_scanning(last, lambda pc: pc >> 16 << 16 in RULES, 9).frames == CALLERS
