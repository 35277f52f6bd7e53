"""Each request object stores its own bound method, a reference cycle, so its tensor is freed only
when the cyclic collector runs. This is late freeing and not a permanent leak: memory climbs,
then drops in bulk at a collection.
"""

import gc
import sys
import time

import torch

torch.set_num_threads(1)
torch.manual_seed(0)
SECONDS = float(sys.argv[1]) if len(sys.argv) > 1 else 8.0


class Request:
    def __init__(self, x):
        self.features = torch.outer(x, x)  # CULPRIT
        self.on_done = self.finish

    def finish(self):
        return self.features.sum().item()


signal = torch.randn(256)
Request(signal).on_done()
gc.collect()

print("READY", flush=True)
deadline = time.monotonic() + SECONDS
while time.monotonic() < deadline:
    Request(signal).on_done()
    time.sleep(0.02)
