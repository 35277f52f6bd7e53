"""Training loops that leak memory which is no tensor."""

import ctypes
import hashlib
import io
import logging
import mmap
import sqlite3

import numpy as np
import torch
from PIL import Image

from corpus.catalog import leaking
from corpus.job import Training
from corpus.sizes import by_mallinfo, by_tracemalloc, libc


def train_beside(job, leak, size):
    training = Training(job)
    for _ in job.steps():
        training.step()
        job.leaks(leak(), size)


@leaking
def a_record_for_each_sample(job):
    history, count = [], job.randint(100, 200)

    def log():
        for index, loss in enumerate(torch.rand(count).tolist()):
            history.append({"index": 1000 + index, "loss": loss, "source": f"shard-{loss:.6f}"})  # CULPRIT

    train_beside(job, log, by_tracemalloc(log))


@leaking
def every_sentence_memoised(job):
    memo, count = {}, job.randint(30, 60)

    def encode():
        for _ in range(count):
            sentence = job.randbytes(job.length()).hex()
            memo[sentence] = [300 + ord(each) for each in sentence]  # CULPRIT

    train_beside(job, encode, by_tracemalloc(encode))


@leaking
def digests_of_all_that_was_seen(job):
    seen, count = set(), job.randint(200, 400)

    def deduplicate():
        for _ in range(count):
            seen.add(hashlib.sha512(job.randbytes(16)).hexdigest())  # CULPRIT

    train_beside(job, deduplicate, by_tracemalloc(deduplicate))


@leaking
def log_handler_that_buffers(job):
    records, logger, count = [], logging.getLogger("training"), job.randint(40, 80)

    class Buffer(logging.Handler):
        def emit(self, record):
            records.append(record)  # CULPRIT

    logger.addHandler(Buffer())

    def log():
        for _ in range(count):
            logger.warning("the loss is %f", job.random())

    train_beside(job, log, by_tracemalloc(log))


@leaking
def predictions_kept_as_arrays(job):
    predictions, rows = [], job.randint(20, 200)

    def evaluate():
        logits = torch.randn(rows, 100).numpy()
        predictions.append(np.exp(logits))  # CULPRIT

    train_beside(job, evaluate, 4 * 100 * rows)


@leaking
def raw_samples_cached(job):
    cache, size = {}, job.randint(10_000, 40_000)

    def load():
        for _ in range(4):
            cache[len(cache)] = job.randbytes(size)  # CULPRIT

    train_beside(job, load, 4 * size)


@leaking
def decoded_images_cached(job):
    cache, side, encoded = [], job.randint(64, 160), io.BytesIO()
    Image.frombytes("RGB", (side, side), job.randbytes(3 * side * side)).save(encoded, "PNG")

    def load():
        cache.append(Image.open(io.BytesIO(encoded.getvalue())).convert("RGBA"))  # CULPRIT

    train_beside(job, load, by_mallinfo(load))


@leaking
def a_library_never_frees(job):
    size = job.randint(2_000, 6_000)

    def call():
        for _ in range(20):
            ctypes.memset(libc.malloc(size), job.randrange(1, 256), size)  # CULPRIT

    train_beside(job, call, 20 * size)


@leaking
def metrics_in_a_database_in_memory(job):
    database, count = sqlite3.connect(":memory:"), job.randint(100, 200)
    database.execute("CREATE TABLE metrics (loss, embedding)")

    def log():
        rows = [(job.random(), job.randbytes(256)) for _ in range(count)]
        database.executemany("INSERT INTO metrics VALUES (?, ?)", rows)  # CULPRIT
        database.commit()

    train_beside(job, log, by_mallinfo(log))


@leaking
def staging_buffers_never_unmapped(job):
    buffers, size = [], mmap.PAGESIZE * job.randint(16, 64)

    def stage():
        buffers.append(mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE))  # CULPRIT
        buffers[-1].write(job.randbytes(size))

    train_beside(job, stage, size)
