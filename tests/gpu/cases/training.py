"""A training loop on the GPU, with the fault that argv[2] names.

leak     the marked clone is never freed; also with PYTORCH_CUDA_ALLOC_CONF=backend:cudaMallocAsync
queue    healthy: a full queue, whose size the allocator rounds up
pinned   the marked copy leaks pinned host memory
workers  healthy: forked workers own none of the GPU's memory, though they have a tensor of 200 MiB
"""

import collections
import sys
import time

import torch
from torch import nn

torch.set_num_threads(1)
SECONDS, FAULT = float(sys.argv[1]), sys.argv[2]
layers = [nn.Linear(512, 2048, bias=False), nn.ReLU(), nn.Linear(2048, 2048, bias=False), nn.ReLU()]
model = nn.Sequential(*layers, nn.Linear(2048, 8, bias=False)).cuda()
optimizer = torch.optim.Adam(model.parameters())
kept, recent = [], collections.deque(maxlen=2000)


def step():
    out = model(torch.randn(2048, 512, device="cuda"))
    time.sleep(0.004)
    out.sum().backward()
    optimizer.step()
    optimizer.zero_grad()
    if FAULT == "leak":
        kept.append(out.detach().clone())  # CULPRIT
    elif FAULT == "queue":
        recent.append(torch.empty(21168, device="cuda"))
    elif FAULT == "pinned":
        kept.append(out.detach().to("cpu", non_blocking=True))  # CULPRIT
    time.sleep(0.004)


for _ in range(5):
    step()
if FAULT == "queue":
    recent.extend(torch.empty(21168, device="cuda") for _ in range(recent.maxlen))
if FAULT == "workers":
    last_epoch = torch.empty(200 << 20, dtype=torch.uint8, device="cuda")
    batches = iter(torch.utils.data.DataLoader(range(10**6), num_workers=2))
    del last_epoch

print("READY", flush=True)
deadline = time.monotonic() + SECONDS
while time.monotonic() < deadline:
    step()
