"""Ranks that issue a given number of collectives, the last of which one rank leaves out.

Usage: collectives.py FOLDER RANKS COUNT FATE. Each rank saves PyTorch's own dump of its Flight Recorder, if it has one.
"""

import multiprocessing
import os
import pickle
import sys
import threading
import time

import torch
import torch.distributed as dist

folder, ranks, count, fate = sys.argv[1], int(sys.argv[2]), int(sys.argv[3]), sys.argv[4]
torch.set_num_threads(1)


def dump(rank):
    time.sleep(1.5)
    if read := getattr(torch._C._distributed_c10d, "_dump_fr_trace", None):
        entries = pickle.loads(read(includeStackTraces=False)).get("entries", [])
        with open(f"{folder}/{rank}.pickle", "wb") as file:
            pickle.dump(entries, file)
    dumped.release()


def train(rank):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", init_method=f"file://{folder}/store", rank=rank, world_size=ranks)
    pair = dist.new_group([0, 1])
    if rank < 2:
        dist.broadcast(torch.ones(2), 0, pair)
    for _ in range(count - 1):
        dist.all_reduce(torch.ones(3, 5))
    threading.Thread(target=dump, args=(rank,)).start()
    if rank == ranks - 1 and fate == "dies":
        # Its child keeps its sockets open, as a DataLoader's worker would.
        if not os.fork():
            time.sleep(10**6)
        dumped.release()
        os._exit(3)
    if rank == ranks - 1:
        time.sleep(10**6)  # LATE
    dist.all_reduce(torch.ones(3, 5))  # WAITS


context = multiprocessing.get_context("fork")
dumped = context.Semaphore(0)
for rank in range(ranks):
    context.Process(target=train, args=(rank,)).start()
for _ in range(ranks):
    dumped.acquire()
print("READY", flush=True)
time.sleep(10**6)
