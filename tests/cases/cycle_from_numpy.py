"""itertools.cycle remembers every sample from its first pass over the loader. The samples are
torch.from_numpy wrappers, so NumPy allocated the bytes and PyTorch's CPU allocator never sees
them.
"""

import itertools
import sys
import time

import numpy as np
import torch

torch.set_num_threads(1)
torch.manual_seed(0)
SECONDS = float(sys.argv[1]) if len(sys.argv) > 1 else 8.0


class Scans(torch.utils.data.Dataset):
    def __len__(self):
        return 1_000_000

    def __getitem__(self, i):
        pixels = np.full((256, 512), i, dtype=np.float32)  # CULPRIT
        return torch.from_numpy(pixels)


samples = itertools.cycle(torch.utils.data.DataLoader(Scans(), batch_size=None))
next(samples).mean()

print("READY", flush=True)
deadline = time.monotonic() + SECONDS
while time.monotonic() < deadline:
    next(samples).mean()
    time.sleep(0.05)
