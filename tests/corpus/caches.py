"""Caches and replay buffers that were full before the recording, alone and beside a leak."""

import collections
import functools

import torch

from corpus.catalog import filling, healthy, leaking
from corpus.job import Training


def lru(job, entries, longest):
    """Returns a function that misses a full cache of embeddings of many lengths."""
    cache = collections.OrderedDict()

    def miss():
        cache[object()] = torch.ones(job.randint(1, longest), 128)
        if len(cache) > entries:
            cache.popitem(last=False)

    for _ in range(entries):
        miss()
    return miss


@healthy
def full_lru(job):
    miss = lru(job, job.randint(2000, 3000), job.randint(256, 512))
    for _ in job.steps(0.01):
        miss()


@healthy
def lru_that_turns_over(job):
    training, miss = Training(job, batch=64), lru(job, job.randint(200, 500), 1024)
    for _ in job.steps(0.005):
        training.step()
        miss()


@healthy
def cache_bounded_in_bytes(job):
    cache, limit, used = collections.deque(), job.randint(100, 300) << 20, 0
    for step in job.steps(warm_up=3000):
        value = torch.ones(job.length(2000), 1024)
        while used + value.nbytes > limit:
            used -= cache.popleft().nbytes
        cache.append(value)
        used += value.nbytes
        if step > 3000:
            (value.T @ value @ torch.ones(1024, 512)).sum()


@healthy
def replay_buffer_overwritten_at_random(job):
    training, size = Training(job, batch=64), job.randint(1000, 3000)
    buffer = [(torch.ones(4, 42, 42), torch.ones(4, 42, 42), torch.ones(1)) for _ in range(size)]
    for _ in job.steps(0.005):
        buffer[job.randrange(size)] = (torch.rand(4, 42, 42), torch.rand(4, 42, 42), torch.rand(1))
        training.step()


@healthy
def evicts_in_bulk(job):
    cache, bulk = [torch.ones(32768) for _ in range(2000)], job.randint(100, 300)
    for _ in job.steps(0.015):
        cache.append(torch.ones(32768))
        if len(cache) >= 2000 + bulk:
            del cache[:bulk]


@healthy
def memoised_with_hot_keys(job):
    @functools.lru_cache(job.randint(300, 600))
    def lookup(key):
        return torch.ones(1 + key * 7919 % 300, 256)

    def key():
        return int(job.paretovariate(0.15)) % 100_000

    for _ in range(20_000):
        lookup(key())
    for _ in job.steps(0.005):
        lookup(key()).sum()


@filling
def lru_still_filling(job):
    cache = collections.deque(maxlen=100_000)
    for _ in job.steps(0.02):
        cache.append(torch.ones(job.randint(1, 256), 128))


@filling
def masks_by_length(job):
    masks, lengths = {}, job.randint(150, 300)
    for _ in job.steps(0.02):
        length = job.randrange(lengths)
        if length not in masks:
            masks[length] = torch.ones(256, 256)


@leaking
def leak_beside_a_replay_buffer(job):
    size, each_step = 4096 * job.randint(2, 6), job.randint(1, 8)
    replay, log = collections.deque((torch.ones(size) for _ in range(4000)), maxlen=4000), []
    for _ in job.steps(0.02):
        for _ in range(each_step):
            replay.append(torch.randn(size))
        log.append(job.leaks(replay[-1].clone()))  # CULPRIT


@leaking
def leak_beside_an_lru(job):
    miss, log = lru(job, job.randint(2000, 3000), 512), []
    for _ in job.steps(0.02):
        log.append(job.leaks(torch.ones(job.randint(1, 128), 128)))  # CULPRIT
        miss()


@leaking
def helper_shared_with_a_cache(job):
    def embed(rows):
        return torch.ones(rows, 256)

    recent, audit, rows = collections.deque((embed(2048) for _ in range(100)), maxlen=100), [], job.randint(64, 256)
    for _ in job.steps(0.02):
        recent.append(embed(2048))
        audit.append(job.leaks(embed(rows)))  # CULPRIT


@leaking
def evicted_entries_still_referenced(job):
    cache, pinned, every = collections.deque((torch.ones(32768) for _ in range(400)), maxlen=400), [], job.randint(2, 4)
    for step in job.steps(0.02):
        cache.append(torch.ones(32768))  # CULPRIT
        if step % every == 0:
            pinned.append(job.leaks(cache[0]))


@leaking
def cache_keyed_by_identity(job):
    training = Training(job)

    @functools.cache
    def mask(key):
        return job.leaks(torch.ones(job.randint(32, 256), 256))  # CULPRIT

    for _ in job.steps():
        training.step()
        mask(object())
