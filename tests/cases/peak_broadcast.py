"""Nothing leaks: every 20th step a broadcast subtraction builds a 64 MiB temporary that lives for
one call, to produce a 1 MiB result. The marked line makes the peak; snapshots taken between
steps do not see it.
"""

import sys
import time

import torch

torch.set_num_threads(1)
torch.manual_seed(0)
SECONDS = float(sys.argv[1]) if len(sys.argv) > 1 else 8.0


def nearest(queries):
    gap = queries[:, None, :] - bank[None, :, :]  # CULPRIT
    return gap.square_().sum(-1).argmin(1)


bank = torch.randn(1024, 64)
queries = torch.randn(256, 64)
step = 0
nearest(queries[:1])

print("READY", flush=True)
deadline = time.monotonic() + SECONDS
while time.monotonic() < deadline:
    step += 1
    (queries @ bank.T).mean()
    if step % 20 == 0:
        nearest(queries)
    time.sleep(0.05)
