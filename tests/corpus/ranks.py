"""Starts the ranks of a job on this host, over gloo."""

import multiprocessing
import os
import tempfile
import threading

import torch.distributed as dist


def _enter(body, rank, count, store):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=count)
    body(rank)


def run_ranks(count, body):
    """Forks `count` ranks, each of which calls `body` with its rank, and never returns."""
    with tempfile.NamedTemporaryFile() as store:
        for rank in range(count):
            multiprocessing.get_context("fork").Process(target=_enter, args=(body, rank, count, store.name)).start()
        threading.Event().wait()
