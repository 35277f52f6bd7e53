"""Real tensors of many kinds, with the process's own list of their storages."""

import ctypes
import gc
import mmap
import os
import tempfile
import threading
from array import array as typed_array

import numpy as np
import torch
from protocol import serve

torch.set_num_threads(1)
kept = [torch.ones(3, 5, dtype=dtype) for dtype in (torch.float16, torch.bfloat16, torch.int64, torch.bool)]
kept += [torch.ones(2, 1, 2, 1, 2, 1, 3), torch.ones(()), torch.ones(7).share_memory_(), torch.ones(5, device="meta")]
base = torch.ones(100, 10)
views = [base[0], base.T]
array = np.ones(1000)
wrappers = [torch.from_numpy(array), torch.from_numpy(array)]
bare_storage = torch.UntypedStorage(333)


def storage_pointer(tensor):
    """Finds the C++ storage without giving it a Python object. It follows one word of counts, or two."""
    first, second = (ctypes.c_uint64 * 2).from_address(tensor._cdata + 16)
    return first if first >> 16 else second


def make_decoys():
    """Makes byte-for-byte copies of C++ objects, with malloc's headers, and a pointer to every word of those."""
    freed = [torch.ones(4321) for _ in range(500)]
    storages = [each.untyped_storage()._cdata for each in freed[:250]] + list(map(storage_pointer, freed[250:]))
    copies = b"".join(ctypes.string_at(each - 16, 112) for each in storages)
    copies += ctypes.string_at(base._cdata - 16, 256)
    loose, mapped = (
        np.frombuffer(copies, "u1").copy(),
        np.frombuffer(mmap.mmap(-1, len(copies), mmap.MAP_PRIVATE), "u1"),
    )
    mapped[:] = loose
    stale = [np.arange(each.ctypes.data, each.ctypes.data + len(each), 8) for each in (loose, mapped)]
    return torch.from_numpy(loose).clone(), loose, mapped, stale


decoys = make_decoys()


def own_list():
    gc.collect()
    found = {bare_storage.data_ptr(): [bare_storage.nbytes(), []]}
    for each in gc.get_objects():
        if issubclass(type(each), torch.Tensor) and not each.is_meta and each.numel():
            storage = each.untyped_storage()
            shape = {"shape": list(each.shape), "dtype": str(each.dtype).removeprefix("torch.")}
            found.setdefault(storage.data_ptr(), [storage.nbytes(), []])[1].append(shape)
    return found


class Saving(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(torch.ones(1004))
        ctx.note = torch.ones(1005)
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient


def hold_through_autograd():
    global leaf, loss, custom, hooked, model
    leaf = torch.ones(1001, requires_grad=True)
    (leaf * 2).sum().backward()
    loss = torch.ones(1002, requires_grad=True).detach().requires_grad_().sum() + leaf.new_ones(1003).mul(leaf[0]).sum()
    custom = Saving.apply(leaf[:1]).sum()
    hooked, captured = torch.ones(1, requires_grad=True), torch.ones(1006)
    hooked.register_hook(lambda gradient: gradient + captured.sum())
    model = torch.nn.Sequential(torch.nn.Linear(1007, 1, bias=False))


def orphan_storages():
    """Leaves storages that only a C++ pointer holds, in the main heap and in a thread's."""

    def make():
        tensor = torch.ones(4321)
        orphans.append(storage_pointer(tensor))
        ctypes.c_uint32.from_address(orphans[-1] + 8).value += 1
        addresses.append(tensor.data_ptr())

    global orphans
    orphans, addresses = typed_array("Q"), []
    make()
    (thread := threading.Thread(target=make)).start()
    thread.join()
    return addresses


def churn():
    def work():
        recent = []
        while True:
            recent = [*recent[-50:], {"tensor": torch.ones(555) + 1}]

    threading.Thread(target=work, daemon=True).start()


def fork_sleeper():
    if not (pid := os.fork()):
        threading.Event().wait()
    return pid


def reserve():
    global untouched
    untouched = torch.empty(1 << 30, dtype=torch.uint8)


def replace_base():
    global base, views
    base, views = torch.ones(2_000_000), []


def wrap():
    global mapped
    array = np.ones(5000, np.uint8)
    first, second = torch.from_numpy(array[1000:]), torch.from_numpy(array)  # WRAPS
    del first
    kept.append(second)
    torch.from_numpy(np.ones(6000, np.uint8))
    torch.from_numpy(torch.ones(7000, dtype=torch.uint8).numpy())
    torch.from_numpy(base.numpy())
    with tempfile.NamedTemporaryFile() as file:
        torch.save([torch.ones(50_000), torch.ones(50_000)], file.name)
        mapped = torch.load(file.name, mmap=True)  # MAPS
        return os.path.getsize(file.name)


def from_blob(path):
    ctypes.CDLL(path).wrap_blobs()


serve(globals())
