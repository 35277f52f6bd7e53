"""Makes and frees NumPy's arrays in every way that it has, with tracemalloc as the oracle."""

import ctypes
import random
import select
import sys
import tempfile
import time
import tracemalloc

import numpy as np
import numpy.random
import torch
from protocol import serve

libc = ctypes.CDLL(None)
libc.malloc.restype, libc.free.argtypes = ctypes.c_void_p, [ctypes.c_void_p]
kept = []
MAKERS = (
    lambda size: np.empty(size),
    lambda size: np.zeros((size, 3), np.float32),
    lambda size: np.arange(size) * 2 + 1,
    lambda size: np.sort(np.random.rand(size))[::2],
    lambda size: np.fromiter(range(size), np.int32),
    lambda size: np.array([[0.5] * size] * 2).T.copy(),
    lambda size: np.concatenate([np.ones(size, bool)] * 3),
    lambda size: torch.ones(size).numpy(),
)


def churn(rounds):
    """Returns the size and the line of each array that is left."""
    chance = random.Random(1)
    tracemalloc.start(10)
    for _ in range(rounds):
        kept.append(chance.choice(MAKERS)(chance.choice([1, 50, 3000, 70_000]) + chance.randrange(50)))
        if chance.random() < 0.6:
            kept.pop(chance.randrange(len(kept)))
    traces = (each for each in tracemalloc.take_snapshot().traces if each.domain == np.lib.tracemalloc_domain)
    return [(each.size, [f.lineno for f in each.traceback if f.filename == __file__][-1]) for each in traces]


def wrap():
    kept.append(torch.from_numpy(np.ones(1 << 20, np.uint8)[: 1 << 18]))


def leak_by_malloc():
    for size in (200, 200, 3000):
        ctypes.memset(libc.malloc(size), 1, size)
    libc.free(libc.malloc(60_000))
    for _ in range(4):
        ctypes.memset(libc.malloc(5000), 1, 5000)


def by_memray(rounds):
    """Returns the line that leaks the most, and its bytes in a round."""
    import memray

    with tempfile.TemporaryDirectory() as folder:
        with memray.Tracker(f"{folder}/trace"):
            for _ in range(rounds):
                leak_by_malloc()
        worst = max(memray.FileReader(f"{folder}/trace").get_leaked_allocation_records(), key=lambda each: each.size)
        return worst.stack_trace()[0][2], worst.size / rounds


def leak_until_told():
    """Returns the rounds in a second."""
    began, rounds = time.monotonic(), 0
    while not select.select([sys.stdin], [], [], 0.004)[0]:
        leak_by_malloc()
        torch.ones(100).sum()
        rounds += 1
    sys.stdin.readline()
    return rounds / (time.monotonic() - began)


serve(globals())
