"""Healthy training loops that are busy with memory which is no tensor."""

import collections
import ctypes
import functools
import io
import json
import tempfile
import threading

import numpy as np
import torch
from PIL import Image

from corpus.catalog import healthy
from corpus.job import Training
from corpus.sizes import libc


def train_beside(job, work, earlier_calls=0):
    training = Training(job)
    for _ in range(earlier_calls):
        work()
    for _ in job.steps():
        training.step()
        work()


@healthy
def augmentation_in_numpy(job):
    random = np.random.default_rng(0)

    def augment():
        images = [random.random((job.randint(64, 128), 96, 3), np.float32) for _ in range(8)]
        return torch.from_numpy(np.stack([np.flip(each[:64], 1) * 2 - 1 for each in images]))

    train_beside(job, augment)


@healthy
def tokenizer_with_a_full_lru(job):
    @functools.lru_cache(job.randint(5_000, 20_000))
    def encode(sentence):
        return [300 + ord(each) for each in sentence]

    train_beside(job, lambda: [encode(job.randbytes(job.length()).hex()) for _ in range(50)], 500)


@healthy
def recent_records_in_a_deque(job):
    recent = collections.deque(maxlen=job.randint(10_000, 50_000))

    def log():
        recent.extend({"loss": loss, "source": f"shard-{loss:.6f}"} for loss in torch.rand(150).tolist())

    train_beside(job, log, 400)


@healthy
def records_written_out_each_epoch(job):
    records, is_due = [], job.period(2, 3.5)

    def log():
        records.extend({"loss": loss, "source": f"shard-{loss:.6f}"} for loss in torch.rand(150).tolist())
        if is_due():
            json.dumps(records)
            records.clear()

    train_beside(job, log)


@healthy
def images_decoded_and_dropped(job):
    side, encoded = job.randint(128, 256), io.BytesIO()
    Image.frombytes("RGB", (side, side), job.randbytes(3 * side * side)).save(encoded, "PNG")

    def load():
        return np.array(Image.open(io.BytesIO(encoded.getvalue())).resize((job.randint(64, 128), 64)))

    train_beside(job, load)


@healthy
def figures_that_are_closed(job):
    from matplotlib import pyplot

    pyplot.switch_backend("Agg")
    is_due = job.period(0.3, 0.6)

    def plot():
        figure, axes = pyplot.subplots()
        axes.imshow(torch.rand(64, 64).numpy())
        figure.savefig(io.BytesIO(), format="raw")
        pyplot.close(figure)

    for _ in range(30):
        plot()
    train_beside(job, lambda: is_due() and plot())


@healthy
def tokens_read_from_a_mapped_file(job):
    with tempfile.TemporaryFile() as file:
        for _ in range(200):
            file.write(job.randbytes(1 << 20))
        tokens = np.memmap(file, np.uint16, "r")
    train_beside(job, lambda: np.array(tokens[(start := job.randrange(len(tokens))) : start + 1024]))


@healthy
def replay_buffer_of_arrays(job):
    width = job.randint(1_000, 4_000)
    buffer = [np.ones(width) for _ in range(5_000)]

    def remember():
        for _ in range(8):
            buffer[job.randrange(len(buffer))] = np.full(width, job.random())

    train_beside(job, remember)


@healthy
def a_library_with_a_bounded_cache(job):
    blocks, most = collections.deque(), job.randint(4_000, 12_000)

    def call():
        for _ in range(20):
            size = job.randint(2_000, 6_000)
            blocks.append(ctypes.memset(libc.malloc(size), job.randrange(1, 256), size))
            if len(blocks) > most:
                libc.free(blocks.popleft())

    train_beside(job, call, 1_500)


@healthy
def a_thread_for_each_upload(job):
    def upload(payload):
        threading.Event().wait(job.uniform(0.05, 0.6))
        return json.loads(payload)

    train_beside(job, lambda: threading.Thread(target=upload, args=[json.dumps(torch.rand(2000).tolist())]).start())
