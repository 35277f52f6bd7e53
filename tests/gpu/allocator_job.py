"""A job that uses the GPU's allocators in many ways, and answers with PyTorch's own figures."""

import contextlib
import ctypes
import json
import random
import sys
import threading
import time
from pathlib import Path

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

sys.path.insert(0, str(Path(__file__).parents[1] / "targets"))
from protocol import serve

MIB = 1 << 20
torch.set_num_threads(1)
model = nn.Sequential(*(nn.Linear(300, 300, bias=False) for _ in range(3))).cuda()
side_stream, chance = torch.cuda.Stream(), random.Random(7)
kept, slots, pools, taken = [], {}, [], []
is_churning, churners = threading.Event(), []


def take(size):
    return torch.empty(size, dtype=torch.uint8, device="cuda")


def oracle():
    stats, is_native = torch.cuda.memory_stats(), torch.cuda.get_allocator_backend() == "native"
    return {
        "segments": torch.cuda.memory_snapshot() if is_native else None,
        **{name: stats[f"{name}_bytes.all.current"] for name in ("allocated", "reserved")},
        **{f"peak_{name}": stats[f"{name}_bytes.all.peak"] for name in ("allocated", "reserved")},
        "retries": stats["num_alloc_retries"],
    }


def reset_peaks():
    torch.cuda.reset_peak_memory_stats()


def gpus():
    found = map(torch.cuda.get_device_properties, range(torch.cuda.device_count()))
    return [{"uuid": f"GPU-{each.uuid}", "bytes": each.total_memory} for each in found]


def train(steps):
    for _ in range(steps):
        out = model(torch.empty(77, 300, device="cuda"))
        out.sum().backward()
        model.zero_grad()


def hook(gradient):
    return torch.empty(4321, device="cuda").sum() + gradient  # HOOK


def recomputed(inputs):
    return model(inputs) + torch.empty(1234, device="cuda").sum()  # RECOMPUTED


def train_with_python_in_backward(is_reentrant):
    out = checkpoint(recomputed, torch.empty(77, 300, device="cuda", requires_grad=True), use_reentrant=is_reentrant)
    (out := out * out).register_hook(hook)
    out.sum().backward()  # BACKWARD


def vary(rounds):
    """Replaces blocks of every class of size on two streams, and now and then gives the cache back."""
    for at in range(rounds):
        with torch.cuda.stream(side_stream if at % 5 == 0 else None):
            slots[chance.randrange(24)] = take(int(2 ** chance.uniform(0, 25.5)))
        if at % 20 == 19:
            torch.cuda.empty_cache()  # EMPTY


def use_a_private_pool():
    # MemPool came with PyTorch 2.5.
    if not hasattr(torch.cuda, "MemPool"):
        return
    pools.append(torch.cuda.MemPool())
    with torch.cuda.use_mem_pool(pools[-1]):
        kept.append(take(3 * MIB))
        take(100)


def free_in_a_private_pool(percent):
    pools.append(torch.cuda.MemPool())
    with torch.cuda.use_mem_pool(pools[-1]):
        take(free_share(percent))


def borrow():
    """Makes a storage that owns nothing, as the outputs of CUDA graph trees are."""
    kept.append(torch._C._construct_storage_from_data_pointer(take(MIB).data_ptr(), torch.device("cuda:0"), MIB))


def churn(is_on):
    def work():
        while is_churning.is_set():
            vary(20)

    if is_on:
        is_churning.set()
        churners.append(threading.Thread(target=work))
        churners[-1].start()
    else:
        is_churning.clear()
        churners.pop().join()


def leak(steps):
    for _ in range(steps):
        train(1)
        kept.append(torch.empty(MIB // 16 - 9, device="cuda"))  # LEAK
        time.sleep(0.02)


def pin(size):
    kept.append(torch.empty(size, dtype=torch.uint8, pin_memory=True))  # PIN


def use_the_host():
    kept.extend([torch.empty(4444, dtype=torch.uint8), torch.empty(5555, dtype=torch.uint8).share_memory_()])
    pin(8192)


def release():
    kept.clear()
    slots.clear()
    pools.clear()
    while taken:
        ctypes.CDLL("libcuda.so.1").cuMemFree_v2(taken.pop())
    torch.cuda.empty_cache()


def take_from_the_driver(size):
    """Allocates past PyTorch's allocator, as a library would."""
    taken.append(ctypes.c_void_p())
    assert not ctypes.CDLL("libcuda.so.1").cuMemAlloc_v2(ctypes.byref(taken[-1]), ctypes.c_size_t(size))  # DRIVER


def leak_in_a_library(steps):
    for _ in range(steps):
        train(1)
        take_from_the_driver(2 * MIB)
        time.sleep(0.02)


def free_share(percent):
    return torch.cuda.mem_get_info()[0] * percent // 100 // (2 * MIB) * 2 * MIB


def hold(percent):
    kept.append(take(free_share(percent)))


def be_refused(percent):
    """Asks for a share of the whole GPU."""
    with contextlib.suppress(torch.cuda.OutOfMemoryError):
        torch.empty(torch.cuda.mem_get_info()[1] * percent // 100, dtype=torch.uint8, device="cuda")  # REFUSED
        raise AssertionError("there was room")


def limit(percent):
    torch.cuda.set_per_process_memory_fraction(percent / 100)


def fill_and_die():
    """Fills the GPU, prints the allocator's own figures at the refusal, and dies of the error."""
    size = free_share(3) + 12345
    try:
        while True:
            kept.append(torch.empty(size, dtype=torch.uint8, device="cuda"))  # FILL
    except torch.cuda.OutOfMemoryError:
        print("ANSWER", json.dumps(oracle()), flush=True)
        raise


def swing(seconds, leaked_bytes):
    """Each step has 10 GiB of activations at its height. Returns the bytes that were kept in a second."""
    began, count = time.monotonic(), len(kept)
    while time.monotonic() < began + seconds:
        activations = [take(128 * MIB) for _ in range(80)]
        if leaked_bytes:
            kept.append(torch.empty(leaked_bytes, dtype=torch.uint8, device="cuda"))  # SLOW LEAK
        while activations:
            activations.pop()
            train(1)
    return (len(kept) - count) * leaked_bytes / (time.monotonic() - began)


train(2)
serve(globals())
