"""A debugging hook was never removed, and its closure keeps every output of the layer."""

import sys
import time

import torch

torch.set_num_threads(1)

model = torch.nn.Sequential(torch.nn.Linear(16, 1024)).requires_grad_(False)


def watch(layer):
    outputs = []
    layer.register_forward_hook(lambda module, args, output: outputs.append(output))


watch(model[0])
batch = torch.randn(128, 16)

print("READY", flush=True)
deadline = time.monotonic() + float(sys.argv[1])
while time.monotonic() < deadline:
    model(batch)  # CULPRIT
    time.sleep(0.05)
