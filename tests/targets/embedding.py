"""Peaks in the last node of its backward pass. Its optimizer allocates only in its first step, for its momentum."""

import torch
from protocol import serve
from torch import nn

model = nn.Sequential(nn.Embedding(5000, 32), nn.ReLU(), nn.Linear(32, 3))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)


def train(steps):
    for _ in range(steps):
        model(torch.arange(8)).sum().backward()
        optimizer.step()
        optimizer.zero_grad()


def sizes():
    return {name: each.nbytes for name, each in model.named_parameters()}


serve(globals())
