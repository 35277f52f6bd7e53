"""Failed requests are kept for a report, and each traceback keeps the variables of its frames."""

import sys
import time

import torch

torch.set_num_threads(1)


def answer():
    logits = torch.ones(512, 256)  # CULPRIT
    raise ValueError(logits.shape)


failures = []

print("READY", flush=True)
deadline = time.monotonic() + float(sys.argv[1])
while time.monotonic() < deadline:
    try:
        answer()
    except ValueError as error:
        failures.append(error)
    time.sleep(0.05)
