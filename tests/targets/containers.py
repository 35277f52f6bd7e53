"""A few objects of every form that the object walker knows, and little else that they lead to."""

import collections
import functools
import gc

from protocol import serve

SOURCE = """
def closing_over(captured):
    return lambda: captured

def generating(suspended):
    yield

def failing(in_frame):
    try:
        raise Error
    except Error as caught:
        yield caught
"""


class Plain:
    def __init__(self):
        self.first, self.second = [], {}


class Slotted:
    __slots__ = ("slot",)


gc.disable()
scope = {"__builtins__": {}, "Error": ValueError}
exec(SOURCE, scope)
things = {
    "list": [[] for _ in range(10)],
    "tuple": ([], ([],)),
    "dict": {number: [] for number in range(10)},
    "keyed": {Plain(): []},
    "set": {Plain() for _ in range(9)},
    "deque": collections.deque([[]] * 70),
    "ordered": collections.OrderedDict(name=[]),
    "slotted": Slotted(),
    "closure": scope["closing_over"]([]),
    "generator": scope["generating"]([]),
    "failed": scope["failing"]([]),
    "cache": functools._lru_cache_wrapper(scope["closing_over"], 3, False, None),
    "module": type(gc)("module"),
}
things["slotted"].slot = things
things["cache"](1)
next(things["generator"])
things["error"] = next(things["failed"])
things["frame"] = things["error"].__traceback__.tb_frame


def addresses():
    return {"all": id(things), **{name: id(thing) for name, thing in things.items()}}


serve(globals())
