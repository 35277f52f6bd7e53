"""Where C++ and Python call each other, and threads that have no Python."""

import sys

import torch
from protocol import serve


class Square(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        torch.empty(101, dtype=torch.uint8)
        return x * x

    @staticmethod
    def backward(ctx, gradient):
        torch.empty(102, dtype=torch.uint8)
        return gradient


def hook(gradient):
    torch.empty(103, dtype=torch.uint8)


def custom():
    x = torch.ones(4, requires_grad=True)
    x.register_hook(hook)
    Square.apply(x).sum().backward()


class Reenter(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, depth):
        ctx.depth = depth
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        with torch.enable_grad():
            x = torch.ones(1 if ctx.depth else 777, requires_grad=True)
            (Reenter.apply(x, ctx.depth - 1) if ctx.depth else x.tanh()).sum().backward()  # WAITS
        return gradient, None


def on_autograds_thread():
    """Past 60 nested calls, the engine hands backward to a thread of its own, as it does for every GPU."""
    sys.setrecursionlimit(10_000)
    Reenter.apply(torch.ones(1, requires_grad=True), 60).sum().backward()


def parallel():
    torch.set_num_threads(2)
    torch.backends.mkldnn.enabled = False
    for _ in range(5):
        torch.randn(64, 20_000).sort(dim=1, stable=True)
        torch.randn(64, 20_000).mode(dim=1)
        torch.nn.functional.conv_transpose2d(torch.ones(8, 4, 16, 16), torch.ones(4, 4, 3, 3))
        torch.nn.functional.conv2d(torch.ones(8, 4, 16, 16), torch.ones(4, 4, 3, 3))


@torch.compile
def fused(x):
    return (x.sin() * 2).relu()


def compiled():
    fused(torch.ones(12_345))


serve(globals())
