"""A writer thread takes one result for every ten that are queued."""

import queue
import sys
import threading
import time

import torch

torch.set_num_threads(1)


def write():
    while True:
        pending.get()
        time.sleep(0.5)


pending = queue.Queue()
threading.Thread(target=write, daemon=True).start()

print("READY", flush=True)
deadline = time.monotonic() + float(sys.argv[1])
while time.monotonic() < deadline:
    pending.put(torch.ones(512, 256))  # CULPRIT
    time.sleep(0.05)
