"""A validation loop that leaks: `total += loss` keeps every step's graph, and the activations in it."""

import time

import torch

hidden = torch.nn.Linear(16, 1024)
output = torch.nn.Linear(1024, 1)


def validate(batch):
    features = torch.tanh(hidden(batch))
    return output(features).mean()


total = torch.zeros(())
for _ in range(1200):
    loss = validate(torch.randn(128, 16))
    total += loss
    time.sleep(0.05)
