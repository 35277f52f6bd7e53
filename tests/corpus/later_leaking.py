"""Leaking programs that were written after the judge was done."""

import asyncio
import collections
import copy
import time

import torch
from torch import nn

from corpus.catalog import leaking
from corpus.frameworks import bert, run_lightning, run_trainer
from corpus.job import Training, encoder


@leaking
def tiny_steps_keep_their_inputs(job):
    model, seen, rows = nn.Sequential(nn.Linear(32, 64), nn.Tanh(), nn.Linear(64, 1)), [], job.randint(32, 128)
    optimizer = torch.optim.SGD(model.parameters(), 1e-3, momentum=0.9)
    for _ in job.steps(0.001):
        seen.append(job.leaks(torch.randn(rows, 32)))  # CULPRIT
        model(seen[-1]).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()


@leaking
def running_total_keeps_its_graph(job):
    weight, total, rows = torch.randn(256, requires_grad=True), 0, job.randint(64, 512)
    for _ in job.steps(0.02):
        inputs = job.leaks(torch.randn(rows, 256))  # CULPRIT
        total = total + (inputs @ weight).mean()


@leaking
def every_checkpoint_in_memory(job):
    training, saved, is_due = Training(job), [], job.period(1.5, 2.5)
    size = sum(each.nbytes for each in training.model.parameters())
    for _ in job.steps():
        training.step()
        if is_due():
            saved.append(job.leaks(copy.deepcopy(training.model.state_dict()), size))  # CULPRIT


@leaking
def evaluation_results_never_reset(job):
    training, results, evaluates = Training(job), [], job.period(2, 3)
    for _ in job.steps():
        training.step()
        if evaluates():
            with torch.no_grad():
                for _ in range(20):
                    results.append(job.leaks(training.model[0](training.inputs())))  # CULPRIT


@leaking
def tracebacks_kept(job):
    embed, errors, share = encoder(job), [], job.uniform(0.02, 0.1)

    def handle():
        features = torch.ones(job.length() + 100, 2048)  # CULPRIT
        embed(job.length())
        if job.random() < share:
            raise ValueError(job.leaks(features).shape)

    for _ in job.steps(0.02):
        try:
            handle()
        except ValueError as error:
            errors.append(error)


@leaking
def sessions_that_are_never_closed(job):
    sessions, share = {}, job.uniform(0.1, 0.3)

    async def session(number):
        sessions[number] = torch.ones(job.randint(64, 256), 1024)  # CULPRIT
        if is_dropped := job.random() < share:
            job.leaks(sessions[number])
        await asyncio.sleep(job.uniform(0.2, 1.5))
        if not is_dropped:
            del sessions[number]

    async def main():
        async with asyncio.TaskGroup() as group:
            for number in job.steps(warm_up=40):
                group.create_task(session(number))
                await asyncio.sleep(job.expovariate(25))

    asyncio.run(main())


@leaking
def keys_of_a_stream_never_trimmed(job):
    heads = job.randint(4, 12)
    keys = [torch.zeros(heads, 100, 64) for _ in range(4)]
    for _ in job.steps(0.03):
        keys = [torch.cat([each, job.leaks(torch.randn(heads, 1, 64))], 1) for each in keys]  # CULPRIT


@leaking
def episodes_logged_beside_a_replay_buffer(job):
    training, episodes, every = Training(job, batch=64), [], job.randint(5, 20)
    replay = collections.deque(((torch.ones(3, 64, 64), torch.ones(3, 64, 64)) for _ in range(3000)), maxlen=3000)
    for step in job.steps(0.005):
        replay.append((torch.rand(3, 64, 64), torch.rand(3, 64, 64)))
        training.step()
        if step % every == 0:
            episodes.append(job.leaks(torch.stack(replay[-1])))  # CULPRIT


@leaking
def hook_registered_in_each_step(job):
    training, rows = Training(job), job.randint(16, 64)
    for _ in job.steps():
        mask = job.leaks(torch.ones(rows, 1024))  # CULPRIT
        training.model.register_forward_hook(lambda *_, mask=mask: None)
        training.step()


@leaking
def leak_in_busy_hours_only(job):
    embed, kept, period = encoder(job), [], job.uniform(3, 4)
    for _ in job.steps(0.02):
        embed(job.length())
        if time.monotonic() % period < period / 2:
            kept.append(job.leaks(torch.ones(job.length(), 1024)))  # CULPRIT


@leaking
def trainer_keeps_gradients(job):
    model, history = bert(job, "BertForSequenceClassification"), []

    def note(gradient):
        history.append(job.leaks(gradient.clone()))  # CULPRIT

    model.bert.pooler.dense.weight.register_hook(note)
    run_trainer(job, model)


@leaking
def lightning_keeps_each_epochs_outputs(job):
    outputs, epochs = [], []

    def end_epoch():
        epochs.append(job.leaks(torch.cat(outputs)))  # CULPRIT
        outputs.clear()

    run_lightning(job, outputs.append, end_epoch)
