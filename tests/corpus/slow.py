"""Programs that are slow for one reason each. Without `faulty`, each does the same in the way that cures it."""

import gc
import json
import os
import threading
import time

import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

from corpus.job import Training
from corpus.ranks import run_ranks
from corpus.timing import twins


class Samples(Dataset):
    def __init__(self, load):
        self.load = load

    def __len__(self):
        return 10**6

    def __getitem__(self, index):
        return self.load()


def train_on(job, training, batches):
    for _, batch in zip(job.steps(), batches, strict=False):
        training.step()
        batch.sum()


@twins("data_wait")
def decoding_in_a_worker(job, faulty):
    pixels = job.randint(200_000, 400_000) if faulty else 100

    def decode():
        return torch.tensor(float(sum(map(abs, range(pixels)))))  # CULPRIT

    train_on(job, Training(job), DataLoader(Samples(decode), 32, num_workers=1))


@twins("data_wait")
def reading_without_workers(job, faulty):
    latency = job.uniform(0.001, 0.002)

    def read():
        time.sleep(latency)  # CULPRIT
        return torch.zeros(16)

    train_on(job, Training(job, depth=6), DataLoader(Samples(read), 24, num_workers=0 if faulty else 4))


@twins("gil")
def metrics_thread_serialises(job, faulty):
    history = [{"step": step, "loss": job.random()} for step in range(job.randint(2000, 4000))]

    def publish():
        while True:
            json.dumps(history)  # CULPRIT
            time.sleep(0 if faulty else 2)

    threading.Thread(target=publish, daemon=True).start()
    training = Training(job)
    for _ in job.steps():
        training.step()


@twins("compile")
def every_length_is_compiled(job, faulty):
    torch._dynamo.config.cache_size_limit = torch._dynamo.config.accumulated_cache_size_limit = 10_000
    model = torch.compile(nn.Sequential(nn.Linear(256, 256), nn.GELU()), backend="aot_eager", dynamic=False)
    for step in job.steps():
        batch = torch.randn(512 + step * faulty, 256)
        model(batch).sum().backward()  # CULPRIT


@twins("gc")
def collects_in_each_step(job, faulty):
    training = Training(job)
    for step in job.steps():
        training.step()
        if faulty or step % 1000 == 0:
            gc.collect()  # CULPRIT


@twins("gc")
def parse_trees_beside_a_large_index(job, faulty):
    index = [[word] for word in range(job.randint(300_000, 500_000))]
    training, trees = Training(job, depth=1, batch=16), [None] * 40
    if not faulty:
        gc.freeze()
        gc.set_threshold(100_000)
    for step in job.steps():
        trees[step % len(trees)] = [(at, index[at]) for at in range(8000)]
        training.step()


@twins("threads")
def more_threads_than_cores(job, faulty):
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])
    training = Training(job)
    torch.set_num_threads(job.randint(8, 12) if faulty else 1)  # CULPRIT
    for _ in job.steps():
        training.step()


def replicated(job):
    training = Training(job, depth=1)
    training.model = nn.parallel.DistributedDataParallel(training.model)
    return training


@twins("straggler")
def one_rank_logs_histograms(job, faulty):
    def body(rank):
        training = replicated(job)
        for step in job.steps():
            training.step()
            if rank == 0 and (faulty or step % 500 == 499):
                training.model.module[0].weight.detach().flatten().sort()  # CULPRIT

    run_ranks(2, body)


@twins("straggler")
def one_rank_has_a_slow_disk(job, faulty):
    def body(rank):
        def read():
            time.sleep(0.03 if faulty and rank == 1 else 0)  # CULPRIT
            return torch.zeros(16)

        train_on(job, replicated(job), DataLoader(Samples(read), 4, num_workers=1))

    run_ranks(2, body)
