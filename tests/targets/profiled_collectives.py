"""Issues several kinds of collective under PyTorch's profiler."""

import collections
import os
import sys

import torch
import torch.distributed as dist
from protocol import serve

os.environ["GLOO_SOCKET_IFNAME"] = "lo"
dist.init_process_group("gloo", init_method=f"file://{sys.argv[1]}/store", rank=0, world_size=1)


def profile():
    values = torch.ones(8)
    with torch.profiler.profile() as profiler:
        for _ in range(3):
            dist.all_reduce(values)
        dist.broadcast(values, 0)
        dist.all_gather([torch.empty(8)], values)
        dist.barrier()
    return collections.Counter(each.name for each in profiler.events() if each.name.startswith("c10d::"))


serve(globals())
