"""Training loops, with epochs, evaluation and slow steps."""

import time

import torch
from torch import nn

from corpus.catalog import healthy, leaking, leaking_for_a_part
from corpus.job import Training


@healthy
def plain_training(job):
    training = Training(job, depth=job.randint(2, 5))
    for _ in job.steps():
        training.step()


@healthy
def epoch_outputs_cleared(job):
    training, outputs, epoch_ends, rows = Training(job), [], job.period(2, 5), job.randint(16, 128)
    for _ in job.steps():
        training.step()
        outputs.append(torch.randn(rows, 512))
        if epoch_ends():
            outputs.clear()


@healthy
def long_epochs(job):
    training, outputs, epoch_ends = Training(job), [], job.period(6, 8)
    for _ in job.steps():
        training.step()
        outputs.append(torch.randn(64, 512))
        if epoch_ends():
            torch.cat(outputs).mean()
            outputs = []


@healthy
def best_weights_replaced(job):
    training, improves = Training(job), job.at_random(job.uniform(1.5, 3))
    best = {name: value.clone() for name, value in training.model.state_dict().items()}
    for _ in job.steps():
        training.step()
        if improves():
            best = {name: value.clone() for name, value in training.model.state_dict().items()}
    return best


@healthy
def accumulation_and_evaluation(job):
    training, evaluates, every = Training(job), job.period(3, 5), job.randint(4, 16)
    for step in job.steps():
        training.loss().backward()
        if step % every == 0:
            training.optimizer.step()
            training.optimizer.zero_grad()
        if evaluates():
            with torch.no_grad():
                torch.cat([training.model[0](training.inputs()) for _ in range(40)]).std()


class Waits(nn.Module):
    """Stands for a layer that takes long, as on a busy device."""

    def __init__(self, seconds):
        super().__init__()
        self.seconds = seconds

    def forward(self, inputs):
        time.sleep(self.seconds)
        return inputs.tanh()


def slow_training(job, seconds):
    training = Training(job)
    training.model = nn.Sequential(training.model[0], *(Waits(seconds / 16) for _ in range(16)), training.model[-1])
    return training


@healthy
def slow_steps(job):
    training = slow_training(job, job.uniform(2.5, 4.5))
    for _ in job.steps(warm_up=1):
        training.step()


@healthy
def loader_with_workers(job):
    training, rows = Training(job, batch=64), job.randint(200, 600)
    data = torch.utils.data.TensorDataset(torch.randn(64 * rows, 256))
    batches = (batch for _ in iter(int, 1) for batch in torch.utils.data.DataLoader(data, 256, num_workers=1))
    for _, (batch,) in zip(job.steps(0.01), batches, strict=False):
        training.step()
        batch.mean()


@leaking
def predictions_kept(job):
    training, kept, rows = Training(job), [], job.randint(16, 128)
    for _ in job.steps():
        training.step()
        kept.append(job.leaks(torch.randn(rows, 256)))  # CULPRIT


@leaking
def losses_kept(job):
    losses, errors = [], torch.randn(64)
    for step in job.steps():
        losses.append(job.leaks(errors.mean()))  # CULPRIT
        if step % 2 == 0:
            time.sleep(job.uniform(0.001, 0.003))


@leaking
def snapshot_each_epoch(job):
    training, snapshots, epoch_ends = Training(job), [], job.period(1.5, 3)
    for _ in job.steps():
        training.step()
        if epoch_ends():
            snapshots.append(job.leaks(training.model[0].weight.detach().clone()))  # CULPRIT


@leaking
def bad_batches_kept(job):
    training, failures, fails = Training(job), [], job.at_random(job.uniform(1, 2))
    for _ in job.steps():
        training.step()
        if fails():
            failures.append(job.leaks(torch.ones(job.randint(1, 6) << 19)))  # CULPRIT


@leaking
def some_outputs_outlive_their_epoch(job):
    training, outputs, samples, epoch_ends = Training(job), [], [], job.period(1.5, 2.5)
    every, rows = job.randint(4, 8), job.randint(64, 192)
    for step in job.steps():
        training.step()
        outputs.append(torch.randn(rows, 512))  # CULPRIT
        if step % every == 0:
            samples.append(job.leaks(outputs[-1]))
        if epoch_ends():
            outputs.clear()


@leaking
def leak_beside_epoch_outputs(job):
    training, outputs, kept, epoch_ends = Training(job), [], [], job.period(3, 6)
    for _ in job.steps():
        training.step()
        outputs.append(torch.randn(256, 512))
        kept.append(job.leaks(outputs[-1][:24].clone()))  # CULPRIT
        if epoch_ends():
            outputs.clear()


@leaking
def slow_steps_keep_a_batch(job):
    training, kept = slow_training(job, job.uniform(1.8, 2.8)), []
    for _ in job.steps(warm_up=1):
        training.step()
        kept.append(job.leaks(torch.randn(training.batch, training.width)))  # CULPRIT


@leaking
def history_concatenated(job):
    training, history, rows = Training(job), torch.zeros(0, 256), job.randint(8, 24)
    for _ in job.steps(0.02):
        training.step()
        history = torch.cat([history, job.leaks(torch.randn(rows, 256))])  # CULPRIT


@leaking_for_a_part
def leak_after_a_phase(job):
    training, kept, begins = Training(job), [], time.monotonic() + job.uniform(5, 8)
    for _ in job.steps():
        training.step()
        if time.monotonic() > begins:
            kept.append(job.leaks(torch.randn(64, 512)))  # CULPRIT
