"""No sizeable tensor leaks, so there is no culprit line: the kept predictions are 512 bytes each.
They land between freed 512 KiB temporaries that glibc then fails to reuse, so RSS grows while
live bytes stay nearly flat; malloc_trim gives the memory back.
"""

import sys
import time

import torch

torch.set_num_threads(1)
torch.manual_seed(0)
SECONDS = float(sys.argv[1]) if len(sys.argv) > 1 else 8.0


weight = torch.randn(16, 2048)
batch = torch.randn(64, 16)
predictions = []
(batch @ weight).argmax(1)

print("READY", flush=True)
deadline = time.monotonic() + SECONDS
while time.monotonic() < deadline:
    predictions.append((batch @ weight).argmax(1))
    time.sleep(0.04)
