"""Sites in hand-assembled x86-64 functions."""

import pytest

from tracer.target.arch import x86_64
from tracer.target.arch.instruction import Entry
from tracer.target.probing.exits import find_exits

ENDBR, PUSH_RBX, POP_RBX, RET, CALL_RAX = "f30f1efa", "53", "5b", "c3", "ffd0"
XOR_EDI, SUB_RSP_24, VZEROUPPER = "31ff", "4883ec18", "c5f877"


@pytest.mark.parametrize(
    ("code", "entry"),
    [
        (PUSH_RBX + RET, Entry(0x1000, 0, True)),
        (ENDBR + PUSH_RBX + RET, Entry(0x1004, 0, True)),
        (SUB_RSP_24 + "7400" + RET, Entry(0x1004, 24, True)),
        (ENDBR + XOR_EDI + PUSH_RBX, Entry(0x1000, 0, False)),
        (VZEROUPPER + RET, None),
    ],
)
def test_an_entry_is_emulated_if_the_arguments_last_until_then(code, entry):
    assert x86_64.find_entry(bytes.fromhex(code), 0x1000, 1) == entry


@pytest.mark.parametrize(
    ("code", "exits"),
    [
        # The branch after the kernel call, not the call to free that it may skip.
        (PUSH_RBX + CALL_RAX + "7405" + "e800100000" + POP_RBX + RET, [0x1003]),
        # Two kernel calls, each with its own way out.
        ("7405" + CALL_RAX + "eb00" + RET + CALL_RAX + "eb00" + RET, [0x1004, 0x1009]),
        # Nothing emulated follows the kernel call.
        (PUSH_RBX + "7400" + CALL_RAX + POP_RBX + RET, []),
        # The only branch is a loop's, and would be hit many times.
        (CALL_RAX + "90" + "75fd" + RET, []),
    ],
)
def test_each_way_out_passes_exactly_one_exit(code, exits):
    assert find_exits(x86_64.decode(bytes.fromhex(code), 0x1000)) == exits
