"""No tensor leaks and nothing new is retained, so there is no culprit line. The forked worker
reads a big list of Python strings, refcount writes copy the parent's pages, and the worker's
private memory (not its RSS, and not the parent's) grows until all of the roughly 130 MiB list
is copied.
"""

import sys
import time

import torch

torch.set_num_threads(1)
torch.manual_seed(0)
SECONDS = float(sys.argv[1]) if len(sys.argv) > 1 else 8.0


class Captions(torch.utils.data.Dataset):
    def __init__(self):
        self.rows = [str(i).rjust(400, "x") for i in range(300_000)]

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, i):
        return len(self.rows[i])


def forever(loader):
    while True:
        yield from loader


loader = torch.utils.data.DataLoader(
    Captions(), batch_size=1024, num_workers=1, multiprocessing_context="fork", persistent_workers=True
)
batches = forever(loader)
next(batches)

print("READY", flush=True)
deadline = time.monotonic() + SECONDS
while time.monotonic() < deadline:
    next(batches).sum()
    time.sleep(0.05)
