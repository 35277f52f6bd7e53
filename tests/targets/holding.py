"""Holds real C++ tensors in every kind of Python container, on any Python. Each has its own size.

Where there is no torch, the wrapper type is made here, with torch's name and layout.
"""

import collections
import ctypes
import functools
import gc
import sys
import threading
import time
import weakref

from protocol import serve

shim = ctypes.CDLL(sys.argv[1])
shim.make_tensor.restype = ctypes.c_void_p


class Spec(ctypes.Structure):
    _fields_ = [
        ("name", ctypes.c_char_p),
        ("basicsize", ctypes.c_int),
        ("itemsize", ctypes.c_int),
        ("flags", ctypes.c_uint),
        ("slots", ctypes.c_char_p),
    ]


BASE_TYPE = 1 << 10
spec = Spec(b"torch._C.TensorBase", 32, 0, BASE_TYPE, bytes(16))
ctypes.pythonapi.PyType_FromSpec.restype = ctypes.py_object


class Tensor(ctypes.pythonapi.PyType_FromSpec(ctypes.byref(spec))):
    pass


def tensor(size, device=0):
    made = Tensor()
    ctypes.c_void_p.from_address(id(made) + 16).value = shim.make_tensor(ctypes.c_size_t(size), device, 1)
    return made


class Plain:
    def __init__(self, size):
        self.first, self.value = None, tensor(size)

    def method(self):
        pass


class Slotted:
    __slots__ = ("other", "slot")


class Owner:
    shared = tensor(114)


def closing_over(size):
    unused, captured = 0, tensor(size)
    return lambda: (unused, captured)


def generating(size):
    suspended = tensor(size)
    for _ in [tensor(size + 1)]:
        yield
    del suspended


@functools.lru_cache(maxsize=10)
def cached(size):
    return tensor(size)


def failing(size):
    in_frame = tensor(size)  # noqa: F841
    raise ValueError


def waiting(size, started):
    local = tensor(size)  # noqa: F841
    started.set()
    threading.Event().wait()


def defaulted(argument=tensor(115)):  # noqa: B008
    pass


def make_cycle(size):
    made = Plain(size)
    made.first = made.method


gc.disable()
alone = tensor(100)
listed = [None, *(tensor(101) for _ in range(3))]
nested = {"key": (1, [tensor(102)])}
numbered = {number: tensor(103) for number in range(500)}
in_set = {tensor(104)}
queued = collections.deque(tensor(105) for _ in range(200))
queued.popleft()
plain, with_dict = Plain(106), Plain(107)
vars(with_dict)
slotted = Slotted()
slotted.slot = tensor(108)
closure = closing_over(109)
generator = generating(110)
next(generator)
cached(112)
try:
    failing(113)
except ValueError as caught:
    error = caught
partial = functools.partial(print, tensor(116))
keyed = {tensor(117): 1}
ordered = collections.OrderedDict(name=tensor(118))
started = threading.Event()
threading.Thread(target=waiting, args=(119, started), daemon=True).start()
started.wait()
make_cycle(120)
make_cycle(120)
only_weakly = tensor(121)
weak = weakref.ref(only_weakly)
ctypes.pythonapi.Py_IncRef(ctypes.py_object(only_weakly))
# A stray word that points at what looks like an enormous tuple.
mirage = (ctypes.c_uint64 * 4)(1, id(tuple), 1 << 27, id(only_weakly))
ctypes.c_void_p.from_address(id(alone) + 24).value = ctypes.addressof(mirage)
del only_weakly
on_gpu = tensor(122, device=1)
shim.make_tensor(ctypes.c_size_t(123), 0, 0)
itself = [tensor(124)]
itself.append(itself)


def nest(depth):
    global deep
    deep = [tensor(125)]
    for _ in range(depth):
        deep = [deep]


def keep_growing():
    """Both containers are moved again and again, and their old tables are overwritten."""

    def grow():
        while True:
            growing.append(None)
            changing[len(growing)] = None
            changing.pop(len(growing) - 1, None)
            litter.append(bytes(8 * len(growing)))
            time.sleep(0.003)

    global growing, changing
    growing, changing = [tensor(127) for _ in range(100)], {-number: tensor(128) for number in range(100)}
    litter = collections.deque(maxlen=50)
    threading.Thread(target=grow, daemon=True).start()


def crowd(count):
    global many
    many = [{"number": [number]} for number in range(count // 2)]
    many[-1]["tensor"] = tensor(126)


serve(globals())
