"""The host waits for the GPU at the marked line in each step. The wait spins, so a CPU profile shows it as work."""

import torch

torch.set_num_threads(1)
model = torch.nn.Linear(4096, 4096, device="cuda")
batch, total = torch.ones(4096, 4096, device="cuda"), 0.0
model(batch).sum().backward()
print("READY", flush=True)
while True:
    loss = model(batch).sum()
    loss.backward()
    total += loss.item()  # CULPRIT
