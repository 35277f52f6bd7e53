"""Healthy programs that were written after the judge was done."""

import asyncio
import collections
import concurrent.futures
import copy
import heapq
import itertools
import time

import torch
from torch import nn

from corpus.catalog import healthy
from corpus.frameworks import bert, run_lightning
from corpus.job import Training, encoder


@healthy
def tiny_steps_at_full_speed(job):
    model = nn.Sequential(nn.Linear(32, job.randint(32, 128)), nn.Tanh(), nn.LazyLinear(1))
    model(torch.randn(1, 32))
    optimizer = torch.optim.SGD(model.parameters(), 1e-3, momentum=0.9)
    for _ in job.steps(0.001):
        model(torch.randn(64, 32)).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()


@healthy
def rollouts_and_updates(job):
    training, horizon = Training(job, batch=64), job.randint(200, 600)
    for _ in job.steps(warm_up=1):
        rollout = []
        for _ in range(horizon):
            with torch.no_grad():
                observation = torch.randn(16, training.width)
                rollout.append((observation, training.model(observation)))
            time.sleep(0.003)
        for _ in range(20):
            torch.cat([each for each, _ in job.sample(rollout, 32)]).mean()
            training.step()


@healthy
def target_network_copied(job):
    training, is_due = Training(job), job.period(2, 6)
    targets = collections.deque([copy.deepcopy(training.model)], maxlen=1)
    for _ in job.steps():
        training.step()
        if is_due():
            targets.append(copy.deepcopy(training.model))


@healthy
def last_checkpoints_in_memory(job):
    training, is_due, count = Training(job), job.period(1, 3), job.randint(3, 8)
    recent = collections.deque((copy.deepcopy(training.model.state_dict()) for _ in range(count)), maxlen=count)
    for _ in job.steps():
        training.step()
        if is_due():
            recent.append(copy.deepcopy(training.model.state_dict()))


@healthy
def hardest_examples_in_a_heap(job):
    training, order = Training(job, batch=128), itertools.count()
    hardest = sorted(
        (job.random() / 2, next(order), torch.ones(job.length(), 512)) for _ in range(job.randint(50, 400))
    )
    for _ in job.steps():
        training.step()
        heapq.heappushpop(hardest, (job.random(), next(order), torch.randn(job.length(), 512)))


@healthy
def truncated_backpropagation(job):
    width, unrolled = 64 * job.randint(4, 8), job.randint(100, 400)
    cell, hidden = nn.GRUCell(width, width), torch.zeros(32, width)
    for step in job.steps(0.005):
        hidden = cell(torch.randn(32, width), hidden)
        if step % unrolled == unrolled - 1:
            hidden.sum().backward()
            hidden = hidden.detach()


@healthy
def asyncio_batching_server(job):
    embed, pending = encoder(job), []

    async def request():
        pending.append(item := (torch.randn(job.length(), 1024), asyncio.Event()))
        await item[1].wait()

    async def main():
        tasks, flushes = set(), job.at_random(job.uniform(0.3, 1))
        job.ready()
        while True:
            tasks.add(task := asyncio.create_task(request()))
            task.add_done_callback(tasks.discard)
            await asyncio.sleep(job.expovariate(60))
            if flushes():
                embed(job.length())
                while pending:
                    pending.pop()[1].set()

    asyncio.run(main())


@healthy
def load_that_rises_and_falls(job):
    embed, period = encoder(job), job.uniform(5, 12)

    def handle(image):
        embed(job.length(100))
        time.sleep(job.uniform(0.2, 0.6))
        return image.sum().item()

    with concurrent.futures.ThreadPoolExecutor(32) as pool:
        for _ in job.steps(warm_up=10):
            pool.submit(handle, torch.ones(3, 256, 256))
            time.sleep(0.03 + 0.2 * abs(time.monotonic() % period / period - 0.5))


@healthy
def models_swapped_in_and_out(job):
    def load():
        return nn.Sequential(*(nn.Linear(1024, 1024) for _ in range(job.randint(1, 6))))

    loaded, misses = collections.deque((load() for _ in range(4)), maxlen=4), job.at_random(job.uniform(1, 3))
    for _ in job.steps(0.02):
        if misses():
            loaded.popleft()
            loaded.append(load())
        with torch.no_grad():
            job.choice(loaded)(torch.randn(8, 1024))


@healthy
def sliding_window_of_keys(job):
    longest = job.randint(500, 2000)
    keys = [torch.zeros(8, longest, 64) for _ in range(4)]
    for _ in job.steps(0.01):
        keys = [torch.cat([each[:, 1:], torch.randn(8, 1, 64)], 1) for each in keys]


@healthy
def shuffle_buffer(job):
    training, size = Training(job, batch=64), job.randint(500, 4000)
    buffer = [torch.ones(job.length(), 256) for _ in range(size)]
    for _ in job.steps():
        batch = [buffer.pop(job.randrange(len(buffer))) for _ in range(8)]
        nn.utils.rnn.pad_sequence(batch).sum()
        buffer.extend(torch.ones(job.length(), 256) for _ in range(8))
        training.step()


@healthy
def lightning_with_a_metric(job):
    import torchmetrics

    metric = torchmetrics.CatMetric()

    def end_epoch():
        metric.compute()
        metric.reset()

    run_lightning(job, metric.update, end_epoch)


@healthy
def embeddings_written_in_shards(job):
    model, shard, size = bert(job, "BertModel").eval(), [], job.randint(100, 300)
    for _ in job.steps(0.005):
        with torch.no_grad():
            shard.append(model(torch.randint(1000, (8, job.length(128)))).last_hidden_state)
        if len(shard) == size:
            torch.cat([each.mean(1) for each in shard]).numpy().tobytes()
            shard = []
