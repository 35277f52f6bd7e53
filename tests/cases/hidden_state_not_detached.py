"""A recurrent state is carried from batch to batch without detach(), by a function's local variable."""

import sys
import time

import torch

torch.set_num_threads(1)


def main():
    bias = torch.zeros(256, requires_grad=True)
    hidden = torch.zeros(512, 256)
    print("READY", flush=True)
    deadline = time.monotonic() + float(sys.argv[1])
    while time.monotonic() < deadline:
        hidden = torch.tanh(hidden + bias)  # CULPRIT
        time.sleep(0.05)


main()
