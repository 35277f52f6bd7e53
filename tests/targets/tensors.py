"""Tensors that share, swap and lose their storages. Each block has a size that tells it from the others."""

import torch
from protocol import serve
from torch import nn

torch.set_num_threads(1)


def block(size):
    return torch.zeros(size, dtype=torch.uint8)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = nn.ModuleDict({"layers": nn.Sequential(nn.Linear(31, 37, bias=False), nn.Tanh())})
        self.register_buffer("scale", torch.ones(37, dtype=torch.float64))

    def forward(self, x):
        return self.encoder["layers"](x)


model, batch, kept = Net(), torch.ones(5, 31), []
optimizer = torch.optim.Adam(model.parameters(), foreach=True)
older = block(3001)


def train(steps):
    for _ in range(steps):
        optimizer.zero_grad(set_to_none=True)
        model(batch).sum().backward()
        optimizer.step()


train(1)


def swap_storages():
    grown = block(1001)
    view = grown[1:]
    grown.resize_(1002)
    grown.resize_(1003)
    first, second = block(2001), block(2002)
    first.set_(second)
    second.data = block(2003)
    older.data = block(3002)
    kept.extend([grown, view, first, second])
    # How soon addresses come round again is up to malloc, so this goes on until enough of them have.
    places = []
    while len(places) - len(set(places)) <= 25:
        unrelated = block(4001)
        places.append((unrelated._cdata, unrelated.data_ptr()))
    return len(places)


def call_with_shapes():
    x, index = torch.ones(2, 3), torch.zeros(4, dtype=torch.long)
    torch.cat([x, x[:1]])
    x[:, index]
    torch.layer_norm(x, [3], None, torch.ones(3))
    torch.ones(1, 2, 1, 2, 1, 2, 3).half().neg()
    torch.ops.aten.stack.default([x, x])
    torch._foreach_neg([x] * 200)


def take_the_places_of_the_dead():
    """Drops each kind of named tensor, and has a plain one made at its address. Gives those addresses."""
    weight = model.encoder["layers"][0].weight
    dead = [(each.data_ptr(), each._cdata) for each in (weight, weight.grad, *optimizer.state[weight].values())]
    optimizer.zero_grad(set_to_none=True)
    optimizer.state.clear()
    optimizer.param_groups.clear()
    model.encoder["layers"][0].weight = nn.Parameter(torch.ones(37, 31, dtype=torch.float32))
    del weight
    # A little smaller, as an aligned block needs room to spare.
    kept.extend(torch.empty(36, 31) for _ in range(200))  # IMPOSTORS
    optimizer.add_param_group({"params": list(model.parameters())})
    train(2)
    reused = {at for _, at in dead} & {each._cdata for each in kept[-200:]}
    return {"blocks": [data for data, _ in dead], "objects": len(reused)}


def leak_objects(count):
    for _ in range(count):
        kept.append(torch.empty(1 << 30, device="meta"))  # META
        torch.empty(1 << 30, device="meta")
        observed = torch.ones(2)
        kept.append(torch._C._WeakTensorRef(observed))


def keep_objects():
    kept.append(batch[1:])  # VIEW
    kept.append(batch.detach())  # DETACHED
    kept.append(torch.empty(3, device="meta"))  # NOWHERE


serve(globals())
