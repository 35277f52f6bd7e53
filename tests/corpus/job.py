"""Gives a program its random sizes, and keeps its own account of what it leaks, which is the oracle."""

import itertools
import os
import random
import threading
import time

import torch
from torch import nn


class Job(random.Random):
    def __init__(self, seed, log):
        super().__init__(seed)
        self._log = os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND)

    def leaks(self, tensor, size=None):
        """Notes that a tensor's bytes, or `size`, will never be freed, and returns the tensor."""
        size = tensor.untyped_storage().nbytes() if size is None else size
        os.write(self._log, f"{time.monotonic_ns()} {size}\n".encode())
        return tensor

    def ready(self):
        print("READY", flush=True)

    def steps(self, pause=0.0, warm_up=2):
        """Yields step numbers for ever, and prints READY after `warm_up` steps."""
        for step in itertools.count():
            if step == warm_up:
                self.ready()
            yield step
            time.sleep(pause)

    def every(self, seconds):
        """Returns a function that is true once in each period. `seconds` gives the length of the next."""
        due = time.monotonic() + seconds()

        def is_due():
            nonlocal due
            if has_come := time.monotonic() >= due:
                due = time.monotonic() + seconds()
            return has_come

        return is_due

    def period(self, shortest, longest):
        seconds = self.uniform(shortest, longest)
        return self.every(lambda: seconds)

    def at_random(self, mean_seconds):
        return self.every(lambda: self.expovariate(1 / mean_seconds))

    def length(self, longest=300):
        """Draws a request's length, which is mostly short and now and then very long."""
        return min(longest, int(self.lognormvariate(3.3, 0.8)) + 2)

    def serve(self, handle, threads=3, pause=0.02):
        def client():
            while True:
                handle()
                time.sleep(self.expovariate(1 / pause))

        handle()
        for _ in range(threads):
            threading.Thread(target=client).start()
        self.ready()
        threading.Event().wait()


class Training:
    """Trains a small network, as background allocations beside the behaviour that a program shows."""

    def __init__(self, job, depth=2, batch=None):
        self.width, self.batch = 128 * job.randint(4, 8), batch or 128 * job.randint(2, 4)
        layers = [part for _ in range(depth) for part in (nn.Linear(self.width, self.width), nn.ReLU())]
        self.model = nn.Sequential(*layers, nn.Linear(self.width, 10))
        self.optimizer = job.choice([torch.optim.Adam, torch.optim.RMSprop])(self.model.parameters(), lr=1e-5)

    def inputs(self):
        return torch.randn(self.batch, self.width)

    def loss(self):
        return nn.functional.cross_entropy(self.model(self.inputs()), torch.randint(10, (self.batch,)))

    def step(self):
        loss = self.loss()
        loss.backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        return loss


def encoder(job):
    """Returns a function that embeds a request of a given length."""
    width = 64 * job.randint(4, 6)
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(width, 4, 4 * width, batch_first=True), 2).eval()

    def embed(length):
        with torch.inference_mode():
            return model(torch.randn(2, length, width))

    return embed
