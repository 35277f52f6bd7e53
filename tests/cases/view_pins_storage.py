"""Only the first token's 1 KiB vector is kept from each step, but it is a view and pins the whole
512 KiB storage. The fix is .clone() on the slice.
"""

import sys
import time

import torch

torch.set_num_threads(1)
torch.manual_seed(0)
SECONDS = float(sys.argv[1]) if len(sys.argv) > 1 else 8.0


def encode(tokens):
    embedded = table[tokens]
    return torch.nn.functional.layer_norm(embedded, (256,))  # CULPRIT


table = torch.randn(1000, 256)
tokens = torch.randint(1000, (1, 512))
vectors = []
encode(tokens)

print("READY", flush=True)
deadline = time.monotonic() + SECONDS
while time.monotonic() < deadline:
    vectors.append(encode(tokens)[:, 0].detach())
    time.sleep(0.05)
