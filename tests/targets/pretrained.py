"""Trains a small GPT-2 whose weights are views of one mapped file, and whose head is tied to its embedding."""

import functools
import tempfile

import torch
from protocol import serve
from transformers import GPT2Config, GPT2LMHeadModel

torch.set_num_threads(1)
batch, model, optimizer = torch.randint(0, 300, (2, 16)), None, None


def load():
    global model, optimizer
    config = GPT2Config(vocab_size=300, n_positions=16, n_embd=32, n_layer=2, n_head=2, bos_token_id=0, eos_token_id=0)
    with tempfile.TemporaryDirectory() as folder:
        GPT2LMHeadModel(config).save_pretrained(folder)
        model = GPT2LMHeadModel.from_pretrained(folder).train()
    optimizer = torch.optim.AdamW(model.parameters())


def copy_a_layer():
    """Gives its weights blocks of their own, as `to` does for another device or dtype."""
    for parameter in model.transformer.h[1].parameters():
        parameter.data = parameter.data.clone()


def logged(function):
    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        return function(*args, **kwargs)

    return wrapper


@logged
def step():
    optimizer.zero_grad()
    model(batch, labels=batch).loss.backward()
    optimizer.step()


def train(steps):
    for _ in range(steps):
        step()  # TRAIN


def allocate_through_a_wrapper():
    logged(torch.ones)(12_345)  # WRAPPED


def tensors():
    """Gives the module, the address and the bytes of each named tensor."""
    modules = {module: name for name, module in model.named_modules()}
    found = {}
    for name, parameter in model.named_parameters():
        owner = next(modules[each] for each in modules if any(own is parameter for own in each.parameters(False)))
        own = {name: parameter, f"{name}.grad": parameter.grad}
        own |= {f"{name}:{key}": value for key, value in optimizer.state[parameter].items()}
        found |= {label: [owner, tensor.data_ptr(), tensor.nbytes] for label, tensor in own.items()}
    return found


serve(globals())
