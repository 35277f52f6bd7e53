"""Servers, with requests of many lengths, queues and idle times."""

import queue
import threading
import time

import torch

from corpus.catalog import healthy, leaking, leaking_for_a_part
from corpus.job import encoder


@healthy
def threaded_server(job):
    embed = encoder(job)
    job.serve(lambda: embed(job.length()))


@healthy
def bursts_of_requests(job):
    embed, size = encoder(job), job.randint(20, 60)
    for _ in job.steps(warm_up=1):
        batch = []
        for _ in range(size):
            batch.append(torch.randn(64, 1024))
            time.sleep(0.02)
        embed(len(torch.cat(batch)) // 16)
        del batch
        time.sleep(job.uniform(0.5, 3))


@healthy
def generation_with_a_cache(job):
    heads = job.randint(4, 16)
    for _ in job.steps(warm_up=1):
        keys = [torch.zeros(heads, 0, 128) for _ in range(4)]
        for _ in range(job.randint(50, 400)):
            keys = [torch.cat([each, torch.randn(heads, 1, 128)], 1) for each in keys]
            time.sleep(0.005)


@healthy
def queue_that_keeps_up(job):
    pending, load = queue.Queue(), job.uniform(0.6, 0.8)

    def consume():
        while True:
            pending.get().sum()
            time.sleep(job.expovariate(50))

    threading.Thread(target=consume).start()
    for _ in job.steps():
        pending.put(torch.ones(job.randint(64, 1024), 256))
        time.sleep(job.expovariate(50 * load))


@healthy
def workspace_that_grows_to_fit(job):
    embed, workspace = encoder(job), torch.empty(0)
    for _ in job.steps(0.02, warm_up=10):
        length = job.length()
        if len(workspace) < length:
            workspace = torch.zeros(length, 16384)
        embed(length)


@healthy
def sessions_that_expire(job):
    embed, sessions, seconds = encoder(job), [], job.uniform(2, 5)
    for _ in job.steps(0.02, warm_up=200):
        now = time.monotonic()
        sessions = [*(each for each in sessions if each[0] > now), (now + job.uniform(0, seconds), embed(job.length()))]


@leaking
def views_of_answers_kept(job):
    embed, cache = encoder(job), []

    def handle():
        hidden = embed(job.length())  # CULPRIT
        cache.append(job.leaks(hidden[:, 0]))

    job.serve(handle)


@leaking_for_a_part
def leak_and_then_idle(job):
    embed, cache, seconds = encoder(job), [], job.uniform(9, 12)
    for step in job.steps(0.02):
        if step == 0:
            idle_from = time.monotonic() + seconds
        embed(job.length())
        cache.append(job.leaks(torch.randn(job.length(), 512)))  # CULPRIT
        if time.monotonic() > idle_from:
            time.sleep(1000)


@leaking
def failed_requests_kept(job):
    embed, failures, share = encoder(job), [], job.uniform(0.02, 0.04)

    def handle():
        image = torch.ones(3, 512, job.randint(256, 512))  # CULPRIT
        embed(job.length())
        if job.random() < share:
            failures.append(job.leaks(image))

    job.serve(handle, pause=0.05)


@leaking
def one_of_each_burst_kept(job):
    kept, size = [], job.randint(20, 40)
    for _ in job.steps(warm_up=1):
        batch = []
        for _ in range(size):
            batch.append(torch.randn(256, 1024))  # CULPRIT
            time.sleep(0.02)
        kept.append(job.leaks(batch[0]))
        del batch
        time.sleep(job.uniform(0.5, 1.5))


@leaking
def consumer_falls_behind(job):
    pending, rows, share = queue.Queue(), job.randint(64, 256), job.uniform(0.4, 0.7)

    def consume():
        while True:
            taken = pending.get()
            job.leaks(taken, -taken.nbytes)
            time.sleep(0.02 / share)

    threading.Thread(target=consume).start()
    for _ in job.steps(0.02):
        pending.put(job.leaks(torch.ones(rows, 256)))  # CULPRIT


@leaking
def one_endpoint_of_two(job):
    embed, audit = encoder(job), []

    def search():
        return embed(job.length(400)).sum()

    def index():
        audit.append(job.leaks(embed(job.length())))  # CULPRIT

    job.serve(lambda: search() if job.random() < 0.7 else index(), threads=2)
