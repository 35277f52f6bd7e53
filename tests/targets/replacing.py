"""Replaces a value in each kind of place at every step. Each place has a size of its own, but for the twins."""

import collections
import sys
import threading
import time

import torch
from protocol import serve

torch.set_num_threads(1)
PAUSE = float(sys.argv[1])


class State:
    def __init__(self, value):
        self.value = value


class Slotted:
    __slots__ = ("value",)


def following(value):
    """The temporary has the size of the result, so their addresses pass back and forth."""
    temporary = value * 1
    return temporary + 1  # RESULT


def counter():
    count = torch.ones(1010)

    def advance():
        nonlocal count
        count = following(count)

    return advance


plain, slotted = State(torch.ones(1001)), Slotted()
slotted.value = torch.ones(1002)
table = {"fixed": None, "value": torch.ones(1003)}
listed = [None, torch.ones(1004)]
alone = torch.ones(1005)
pair = (torch.ones(1007), torch.ones(1008))
rebuilt = State({"inner": torch.ones(1009)})
advance = counter()
latest = collections.deque([torch.ones(1011)], maxlen=1)
first_twin, second_twin = torch.ones(1012), torch.ones(1012)
in_cpp = torch._C.ScriptList([torch.ones(1013), torch.ones(1014).detach()])


def work():
    global alone, pair, rebuilt, first_twin, second_twin
    local = torch.ones(1006)
    while True:
        plain.value = following(plain.value)
        slotted.value = following(slotted.value)
        table["value"] = following(table["value"])
        listed[1] = following(listed[1])
        alone = following(alone)
        local = following(local)
        pair = (following(pair[0]), following(pair[1]))
        rebuilt = State({"inner": following(rebuilt.value["inner"])})
        advance()
        latest.append(following(latest[0]))
        first_twin = following(first_twin)
        second_twin = following(second_twin)
        time.sleep(PAUSE)


def keep_copying():
    """The list is replaced, and its items stay."""

    def copy():
        global history
        while True:
            history = [*history]
            time.sleep(PAUSE)

    global history
    history = [torch.ones(1015) for _ in range(300)]
    threading.Thread(target=copy, daemon=True).start()


threading.Thread(target=work, daemon=True).start()
serve(globals())
