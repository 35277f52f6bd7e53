"""A compiled training step whose caller keeps an output."""

import time

import torch
from torch import nn

torch.set_num_threads(1)
model = nn.Sequential(nn.Linear(128, 512), nn.GELU(), nn.Linear(512, 512))
optimizer, batch, kept = torch.optim.AdamW(model.parameters()), torch.randn(64, 128), []


@torch.compile
def forward(x):
    output = model(x)
    return output, output.square().mean()


def step():
    optimizer.zero_grad()
    output, loss = forward(batch)  # COMPILED
    loss.backward()
    optimizer.step()
    kept.append(output.detach())


step()
print("READY", flush=True)
while True:
    step()
    time.sleep(0.02)
