"""The main process keeps target batches that a DataLoader worker built in shared memory; each one
pins a /dev/shm mapping and a file descriptor. The bytes are allocated in the worker and mapped
at the marked line, not taken from the main process's CPU allocator; clone() frees the
descriptors.
"""

import sys
import time

import torch

torch.set_num_threads(1)
torch.manual_seed(0)
SECONDS = float(sys.argv[1]) if len(sys.argv) > 1 else 8.0


class Masks(torch.utils.data.Dataset):
    def __len__(self):
        return 1_000_000

    def __getitem__(self, i):
        return torch.ones(8), torch.full((128, 128), float(i))


loader = torch.utils.data.DataLoader(Masks(), batch_size=8, num_workers=1, multiprocessing_context="fork")
batches = iter(loader)
next(batches)
targets = []

print("READY", flush=True)
deadline = time.monotonic() + SECONDS
while time.monotonic() < deadline:
    inputs, masks = next(batches)  # CULPRIT
    masks.sum()
    targets.append(masks)
    time.sleep(0.05)
