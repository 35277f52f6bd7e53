"""Nothing leaks: a bounded buffer was full before the recording, and takes a long time to turn over."""

import collections
import sys
import time

import torch

torch.set_num_threads(1)

buffer = collections.deque((torch.ones(512, 256) for _ in range(300)), maxlen=300)

print("READY", flush=True)
deadline = time.monotonic() + float(sys.argv[1])
while time.monotonic() < deadline:
    buffer.append(torch.ones(512, 256))
    time.sleep(0.05)
