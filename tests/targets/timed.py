"""A loop with delays of known length, which it measures with its own clock. It is the oracle for --wall."""

import collections
import os
import threading
import time

import torch
from protocol import serve
from torch.utils.data import DataLoader, Dataset

torch.set_num_threads(1)
model, spent = torch.nn.Linear(64, 64), collections.Counter()
blocked = threading.Thread(target=threading.Event().wait, daemon=True)
blocked.start()
schedstat = os.open("/proc/thread-self/schedstat", os.O_RDONLY)


def queued_ns():
    """Returns how long this thread has waited for a core, by the scheduler's count."""
    return int(os.pread(schedstat, 100, 0).split()[1])


class Slow(Dataset):
    def __len__(self):
        return 10**6

    def __getitem__(self, index):
        began, queued = time.monotonic_ns(), queued_ns()
        time.sleep(0.02)  # READS
        queued, length = queued_ns() - queued, time.monotonic_ns() - began
        spent["data"] += length
        # The first read comes before the first step.
        spent["asleep_in_steps"] += length - queued if index else 0
        return torch.ones(64)


def train(steps):
    """A step lasts from one call of backward() to the next."""
    used = time.thread_time_ns()
    for step, batch in zip(range(steps + 1), DataLoader(Slow()), strict=False):
        began = time.monotonic_ns()
        time.sleep(0.3 if step == steps // 2 else 0.01)  # PAUSES
        spent["pause"] += time.monotonic_ns() - began
        model(batch).sum().backward()
    return {"blocked": blocked.native_id, "running": time.thread_time_ns() - used, **spent}


def short_threads():
    """Each uses a core for a while, sleeps, and ends."""
    lives = {}

    def live():
        began = time.monotonic_ns()
        while time.thread_time() < 0.1:
            pass
        time.sleep(0.2)
        lives[threading.get_native_id()] = [time.thread_time_ns(), time.monotonic_ns() - began]

    for _ in range(2):
        thread = threading.Thread(target=live)
        thread.start()
        thread.join()
    return lives


def burn(milliseconds):
    deadline = time.monotonic() + milliseconds / 1000
    while time.monotonic() < deadline:
        model(torch.ones(256, 64)).sum().backward()


def two_ops(milliseconds):
    """Both run on OpenMP's threads. Returns the processor time that all threads spent in each."""
    torch.set_num_threads(2)
    values, used = torch.rand(1 << 22), collections.Counter()
    deadline = time.monotonic() + milliseconds / 1000
    while time.monotonic() < deadline:
        began = time.process_time()
        values.lgamma()  # LGAMMA
        middle = time.process_time()
        values.digamma()  # DIGAMMA
        used.update({"aten::lgamma": middle - began, "aten::digamma": time.process_time() - middle})
    return used


def join_cgroup(path):
    with open(path, "w") as file:
        file.write(str(os.getpid()))


serve(globals())
