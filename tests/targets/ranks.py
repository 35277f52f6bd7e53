"""One rank of a job under torchrun, with workers that each last an epoch. Rank 1 keeps its outputs."""

import os
import time

import torch
from torch import distributed, nn
from torch.utils.data import DataLoader, Dataset


class Noise(Dataset):
    def __len__(self):
        return 40

    def __getitem__(self, index):
        time.sleep(0.03)
        return torch.randn(256)


distributed.init_process_group("gloo")
model, kept = nn.parallel.DistributedDataParallel(nn.Linear(256, 8192)), []
loader = DataLoader(Noise(), batch_size=4, num_workers=1)
if distributed.get_rank() == 0:
    print("READY", flush=True)
while not os.path.exists(os.environ["START"]):
    time.sleep(0.05)
for _ in range(4):
    for batch in loader:
        output = model(batch)  # KEPT
        output.sum().backward()
        if distributed.get_rank() == 1:
            kept.append(output.detach())
print("DONE", flush=True)
time.sleep(100)
