"""A job whose processes each hold tensors of a size of their own. Its argument is its weights' size in MiB."""

import mmap
import os
import subprocess
import sys

import torch
from protocol import serve

torch.set_num_threads(1)
weights = torch.ones(int(sys.argv[1]) << 20, dtype=torch.uint8)
shared = torch.ones(1 << 20, dtype=torch.uint8).share_memory_() if "shared" in sys.argv else None
children = []


def reserve(mebibytes):
    """Maps memory and touches almost none of it."""
    global reserved
    reserved = mmap.mmap(-1, mebibytes << 20, flags=mmap.MAP_PRIVATE)
    reserved[0] = 1


def spawn(mebibytes):
    command = [sys.executable, __file__, str(mebibytes)]
    children.append(subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE))
    children[-1].stdout.readline()
    return children[-1].pid


def fork(mebibytes):
    ours, theirs = os.pipe()
    if pid := os.fork():
        os.read(ours, 1)
        return pid
    global batch
    batch = torch.ones(mebibytes << 20, dtype=torch.uint8)
    os.write(theirs, b"!")
    os.read(os.pipe()[0], 1)  # Nothing writes to this pipe, so the child stays until it is killed.


serve(globals())
