"""An unbounded cache on a method keeps a mask for every request, as no two have the same key."""

import functools
import sys
import time

import torch

torch.set_num_threads(1)


class Encoder:
    @functools.cache  # noqa: B019
    def mask(self, request):
        return torch.ones(512, 256)  # CULPRIT


encoder = Encoder()

print("READY", flush=True)
deadline = time.monotonic() + float(sys.argv[1])
while time.monotonic() < deadline:
    encoder.mask(time.monotonic())
    time.sleep(0.05)
