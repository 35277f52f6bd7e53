"""A streaming cache is grown with torch.cat and never trimmed. Every allocation is freed one step
later and the live count stays at one, so a detector that looks for old or accumulating blocks
misses it; the size, and the step time, keep rising.
"""

import sys
import time

import torch

torch.set_num_threads(1)
torch.manual_seed(0)
SECONDS = float(sys.argv[1]) if len(sys.argv) > 1 else 8.0


class Stream:
    def __init__(self):
        self.kv = torch.zeros(0, 2, 512)

    def feed(self, chunk):
        self.kv = torch.cat((self.kv, chunk))  # CULPRIT
        recent = self.kv[-32:]
        return (recent[:, 0] @ chunk[-1, 0]).softmax(0) @ recent[:, 1]


stream = Stream()
chunk = torch.randn(160, 2, 512)
stream.feed(chunk)

print("READY", flush=True)
deadline = time.monotonic() + SECONDS
while time.monotonic() < deadline:
    stream.feed(chunk)
    time.sleep(0.1)
