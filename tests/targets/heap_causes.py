"""Loops for ever in one of the ways in which memory that is no tensor grows. Usage: heap_causes.py WAY"""

import ctypes
import io
import mmap
import platform
import random
import sys
import threading
import time

import numpy as np
import torch

M_ARENA_MAX = -8

torch.set_num_threads(1)
libc = ctypes.CDLL(None)
libc.malloc.restype = libc.syscall.restype = ctypes.c_void_p
kept, model = [], torch.nn.Linear(64, 64)


def profiler():
    torch.profiler.profile().start()
    return lambda: [model(torch.ones(64)) for _ in range(100)]


def onednn_cache():
    layer = torch.nn.Conv2d(8, 8, 3).requires_grad_(False)
    return lambda: layer(torch.ones(2, 8, random.randint(8, 99), random.randint(8, 99)))


def autograd_nodes():
    total = torch.zeros((), requires_grad=True)

    def step():
        nonlocal total
        for _ in range(100):
            total = -total

    return step


def compiler_caches():
    def step():
        exec(f"def function(x): return x * {random.random()}", scope := {})
        kept.append(torch.compile(scope["function"], backend="eager"))
        kept[-1](torch.ones(4))

    return step


def threads():
    def wait(depth=400):
        # Each call through C code takes some of the thread's own stack.
        return next(map(wait, [depth - 1])) if depth else threading.Event().wait()

    return lambda: threading.Thread(target=wait, daemon=True).start()  # THREADS


def system_call():
    call, flags = {"x86_64": 9, "aarch64": 222}[platform.machine()], mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS
    arguments = [ctypes.c_long(each) for each in (call, 0, 1 << 20, mmap.PROT_READ | mmap.PROT_WRITE, flags, -1, 0)]
    return lambda: ctypes.memset(libc.syscall(*arguments), 1, 1 << 18)  # SYSTEM_CALL


def arenas():
    def work():
        blocks = [ctypes.c_void_p(libc.malloc(50_000)) for _ in range(200)]
        for block in blocks:
            ctypes.memset(block, 1, 50_000)
        # The last keeps the arena from shrinking.
        for block in blocks[:-1]:
            libc.free(block)
        threading.Event().wait()

    # glibc makes eight arenas for each core. Further threads would share them, and the growth would end.
    libc.mallopt(M_ARENA_MAX, 1000)
    return lambda: (threading.Thread(target=work).start(), time.sleep(0.5))


def growing_buffer():
    log = io.BytesIO()
    log.write(bytes(40 << 20))
    return lambda: log.write(bytes(1 << 18))  # GROWING_BUFFER


def linked_list():
    def step():
        global kept
        for _ in range(4000):
            kept = (kept, random.random())

    return step


def wrapped_arrays():
    return lambda: kept.append(torch.from_numpy(np.ones(1 << 15)[: 1 << 13]))


def in_a_worker():
    class Samples(torch.utils.data.IterableDataset):
        def __iter__(self):
            while True:
                kept.append(random.randbytes(100_000))  # IN_A_WORKER
                yield torch.ones(4)

    return iter(torch.utils.data.DataLoader(Samples(), num_workers=1)).__next__


step = globals()[sys.argv[1]]()
step()
print("READY", flush=True)
while True:
    step()
    model(torch.ones(64))
    time.sleep(0.02)
