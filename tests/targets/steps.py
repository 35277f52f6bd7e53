"""Runs real PyTorch work, plainly or under torch.profiler."""

import hashlib
import os
import sys
import time

import torch
import workloads
from protocol import serve
from torch._C._profiler import _EventType, _TensorMetadata
from torch.profiler._memory_profiler import TensorKey


def double(x: torch.Tensor) -> torch.Tensor:
    return x * 2


def boxed():
    global custom
    custom = torch.library.custom_op("tests::double", double, mutates_args=())
    x = torch.ones(8, 8)
    index = torch.zeros(1, 8, dtype=torch.long)

    def step():
        torch.ops.aten.add.Tensor(x, x)
        torch.ops.tests.double(x).sum().item()
        x.scatter(0, index, 1.0)
        x.scatter_reduce(0, index, x, "sum")
        (x > 0) & (x > 1)
        x.clone().tril_()

    return step


def errors():
    x = torch.ones(3, 4)

    def step():
        for fail in (lambda: torch.nn.functional.linear(x, x.T), lambda: torch.ops.aten.mm(x, x)):
            try:
                fail()
            except RuntimeError:
                torch.tensor(list(range(77)))
        x.add_(1)
        return x

    return step


leaked = []
step = (globals().get(sys.argv[1]) or getattr(workloads, sys.argv[1]))()
for _ in range(2):
    step()


def run(steps):
    for _ in range(steps):
        step()


def run_for(seconds, leak_per_second=0):
    """Runs steps for a time, leaking at about the rate that is asked for. Returns the bytes leaked in a second."""
    began, size, kept = time.monotonic(), 0, 0
    if leak_per_second:
        run(300)
        size = round(leak_per_second * (time.monotonic() - began) / 300)
    while time.monotonic() < began + seconds:
        step()
        if size:
            leaked.append(torch.ones(size, dtype=torch.uint8))  # SLOW LEAK
            kept += size
    return kept / seconds


def run_for_gdb(steps):
    """Ends with a call of getppid, at which gdb_stacks.py stops collecting."""
    run(steps)
    os.getppid()


def profile(steps):
    with torch.profiler.profile(profile_memory=True) as profiler:
        run(steps)
    events, work = [], list(profiler.profiler.kineto_results.experimental_event_tree())
    while work:
        events.append(work.pop())
        work += events[-1].children
    events.sort(key=lambda event: event.start_time_ns)
    return {
        "memory": [[e.extra_fields.ptr, e.extra_fields.alloc_size] for e in events if e.tag == _EventType.Allocation],
        "ops": [e.name for e in events if e.tag == _EventType.TorchOp],
    }


def memory_profile(steps):
    """Returns each block's address, size, tensor ID and category, and each op's shapes, as the profiler has them."""
    with torch.profiler.profile(profile_memory=True, record_shapes=True, with_stack=True) as profiler:
        run(steps)
    timeline = profiler._memory_profile()
    categories, blocks, ops = timeline._category_snapshot(), [], []
    for event in timeline._op_tree.sorted_nodes:
        kind, fields = event.typed
        if kind == _EventType.Allocation and fields.alloc_size > 0:
            category = categories.get((TensorKey.from_allocation(fields), 0))
            blocks.append([fields.ptr, fields.alloc_size, fields.id, category and category.name.lower()])
        elif kind == _EventType.TorchOp and event.name.count("::") == 1:
            ops.append([event.name, list(map(sizes_of, fields.inputs))])
    return {"blocks": blocks, "ops": ops}


def sizes_of(argument):
    if isinstance(argument, list):
        return [each.sizes for each in argument if isinstance(each, _TensorMetadata)]
    return argument.sizes if isinstance(argument, _TensorMetadata) else []


def train(steps):
    """Returns a digest of everything that training computed, with an op error caught at every step."""
    torch.manual_seed(1)
    model, digest, fail = torch.nn.Linear(32, 32), hashlib.sha256(), errors()
    optimizer = torch.optim.AdamW(model.parameters())
    for _ in range(steps):
        optimizer.zero_grad()
        model(torch.randn(8, 32)).square().mean().backward()
        optimizer.step()
        digest.update(model.weight.detach().numpy().tobytes() + fail().numpy().tobytes())
    return digest.hexdigest()


def exhaust():
    try:
        torch.empty(1 << 50, dtype=torch.uint8)  # TOO MUCH
    except RuntimeError as error:
        return str(error)


def op_names():
    names = (name.partition(".")[0] for name in torch._C._dispatch_get_all_op_names())
    return sorted({name for name in names if name.startswith(("aten::", "c10d::"))})


serve(globals())
