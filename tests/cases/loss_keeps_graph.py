"""The validation total is summed as a tensor with grad enabled, so every step's graph and its
saved tanh output stay alive. Python holds one scalar; the fix (.item() or no_grad) belongs on
the `total +=` line, not on the allocating line.
"""

import sys
import time

import torch

torch.set_num_threads(1)
torch.manual_seed(0)
SECONDS = float(sys.argv[1]) if len(sys.argv) > 1 else 8.0


class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.up = torch.nn.Linear(16, 1024)
        self.down = torch.nn.Linear(1024, 1)

    def forward(self, x):
        h = self.up(x)
        h = torch.tanh(h)  # CULPRIT
        return self.down(h)


net = Net().eval()
batch = torch.randn(128, 16)
total = torch.zeros(())
net(batch).mean()

print("READY", flush=True)
deadline = time.monotonic() + SECONDS
while time.monotonic() < deadline:
    loss = net(batch).mean()
    total += loss
    time.sleep(0.05)
