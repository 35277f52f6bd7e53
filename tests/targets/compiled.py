"""Compiled functions. Each matrix product has a width that tells its block from the others."""

import torch
from protocol import serve

torch.set_num_threads(1)
# Products alone need no C++ compiler, which saves half a minute.
data = torch.randn(100, 8, requires_grad=True)
first, second, third = (torch.randn(*shape, requires_grad=True) for shape in ((8, 11), (11, 13), (13, 17)))
seed, short = torch.ones(100, 17), torch.ones(7, 8)


@torch.compiler.disable
def note():
    pass


def helper(x):
    return x @ second  # SECOND


@torch.compile
def block(x):
    x = x @ first  # FIRST
    x = helper(x)  # HELPER
    note()
    return x @ third  # THIRD


@torch.compile
def twin(x):
    return x @ first  # TWIN


@torch.compile
def other_twin(x):
    return x @ first  # OTHER


def step():
    for each in (data, first, second, third):
        each.grad = None
    block(data).backward(seed)  # STEP


def call(name):
    with torch.no_grad():
        globals()[name](short)


serve(globals())
