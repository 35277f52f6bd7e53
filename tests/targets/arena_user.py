"""Loads the library of arena.c long after PyTorch, and wraps tensors around its blocks."""

import ctypes
import time

import torch
from protocol import serve

MIB = 1 << 20
kept = {}


def load(path):
    arena = kept["arena"] = ctypes.CDLL(path)
    arena.arena_take.restype, arena.arena_give.argtypes = ctypes.c_void_p, [ctypes.c_void_p]


def work():
    arena = kept["arena"]
    arena.arena_give(arena.arena_take(MIB))  # FREED
    block = arena.arena_take(8 * MIB)  # OUTER
    kept["tensor"] = torch.frombuffer((ctypes.c_char * (3 * MIB)).from_address(block + MIB), dtype=torch.uint8)  # INNER
    torch.empty(MIB, dtype=torch.uint8)  # BESIDE
    before = time.monotonic_ns()
    arena.arena_wait(20_000)  # WAIT
    return before, time.monotonic_ns()


serve(globals())
