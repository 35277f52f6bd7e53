"""Drops cycles of many kinds, each with a storage of its own size. Some are garbage, and C++ keeps the others."""

import ctypes
import gc
import sys

import torch
from protocol import serve
from torch.multiprocessing.reductions import StorageWeakRef

torch.set_num_threads(1)
watched, sizes = {}, {}


def compile_a_branch():
    """Tracing torch.cond leaves a cycle in the compiler that reaches the real input, until a full collection."""

    @torch.compile(backend="eager", dynamic=True)
    def route(flag, rows):
        return torch.cond(flag, lambda: rows.amax(1), lambda: rows.amin(1))

    gc.set_threshold(700, 10, 1 << 30)
    rows = torch.ones(300, 100)
    route(torch.tensor(False), rows)
    sizes["compiled"], watched["compiled"] = rows.nbytes, StorageWeakRef(rows.untyped_storage())


if "compile" in sys.argv:
    compile_a_branch()
gc.disable()
in_cpp = torch._C.ScriptList([torch.ones(1)])


class Ring:
    def __init__(self, value):
        self.value, self.itself = value, self


class Remembering(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, saved):
        ctx.save_for_backward(saved)
        return x.clone()


def leaf():
    return torch.ones(1, requires_grad=True)


def case(make):
    data = torch.ones(1000 + len(sizes))
    sizes[make.__name__] = data.nbytes
    # Asking for the storage gives it a Python object, which C++ then keeps.
    watched[make.__name__] = StorageWeakRef(data.untyped_storage())
    make(data)


@case
def plain(data):
    Ring(data)


@case
def storage_alone(data):
    Ring(data.untyped_storage())


@case
def base_of_a_view(data):
    Ring(data[:1])


@case
def gradient(data):
    owner = torch.ones_like(data)
    owner.grad = data
    Ring(owner)


@case
def saved_by_a_graph(data):
    Ring((leaf() * data).sum().exp())


@case
def saved_by_a_node(data):
    Ring((leaf() * data).grad_fn)


@case
def leaf_of_a_graph(data):
    Ring((data.requires_grad_() * data).sum())


@case
def saved_by_a_custom_function(data):
    Ring(Remembering.apply(leaf(), data).sum())


@case
def attribute_of_a_base(data):
    base = torch.ones(2)
    base.extra = data
    Ring(base[:1])


@case
def array_that_is_wrapped(data):
    Ring(torch.from_numpy(data.numpy()))


@case
def local_class(data):
    class Local:
        def method(self):
            return data

    Ring(Local())


@case
def hook_of_a_leaf(data):
    data.requires_grad_().register_hook(lambda _: data)


@case
def late_hook_of_a_leaf(data):
    data.requires_grad_().register_post_accumulate_grad_hook(lambda _: data)


@case
def hook_of_a_result(data):
    result = leaf() + 1
    result.register_hook(lambda _: (result, data))


@case
def hook_of_a_dropped_result(data):
    result = leaf() + 1
    result.register_hook(lambda _: data)
    Ring(result)


@case
def hook_of_a_node(data):
    node = (leaf() + 1).grad_fn
    node.register_hook(lambda *_: (node, data))


@case
def hook_of_a_node_in_use(data):
    result = leaf() + 1
    result.grad_fn.register_prehook(lambda _: (result, data))


@case
def hook_of_a_context(data):
    output = Remembering.apply(leaf(), None)
    context = output.grad_fn
    context.register_hook(lambda *_: (context, data))


@case
def output_on_its_context(data):
    output = Remembering.apply(leaf(), data)
    output.grad_fn.output = output


@case
def later_result_on_a_context(data):
    output = Remembering.apply(leaf(), data)
    output.grad_fn.later = output.sum()


@case
def owner_on_its_gradient(data):
    data.grad = torch.ones_like(data)
    data.grad.owner = data


@case
def view_on_its_base(data):
    data.part = data[:1]


@case
def tensor_also_in_cpp(data):
    in_cpp.append(Ring(data).value)


@case
def storage_also_in_cpp(data):
    in_cpp.append(Ring(data).value.detach())


@case
def graph_also_in_cpp(data):
    product = leaf() * data
    Ring(product.sum())
    in_cpp.append(product.mean())


@case
def ring_of_an_extension(data):
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(Ring(data)))


@case
def class_of_a_live_instance(data):
    global instance

    class Local:
        kept = data

    instance = Local()


def collect():
    """Gives the bytes of each case that is still there, and whether the collector frees them."""
    there = {name: each for name, each in watched.items() if not each.expired()}
    while gc.collect():
        pass
    return {name: [sizes[name], each.expired()] for name, each in there.items()}


serve(globals())
