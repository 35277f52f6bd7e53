"""A device is stored as c10::Device is passed: the type in the low byte and the index in the high one."""

import itertools
from collections.abc import Mapping
from typing import TypeVar

from tracer.model.definitions import Process

Key = TypeVar("Key")

CPU, CUDA, HIP = 0, 1, 6
_NO_INDEX = 0x80
ANY_GPU = 0xFF << 8 | CUDA  # Where a call does not tell which one it means.
# The judge of leaks counts NumPy's arrays apart from tensors, as if they were on this device. No trace has it.
ARRAYS = 0xFF << 8 | CPU
_TYPES = {0: "cpu", 1: "cuda", 6: "hip", 9: "xla", 12: "xpu", 13: "mps", 14: "meta", 15: "hpu", 19: "mtia"}
TYPE_NAMES = (*_TYPES.values(), "privateuseone")


def device_name(device: int) -> str:
    kind, index = device & 0xFF, device >> 8
    name = "privateuseone" if kind == 20 else _TYPES.get(kind, f"device{kind}")
    return name if kind == CPU or index >= _NO_INDEX else f"{name}:{index}"


def type_of(name: str) -> int:
    return next(number for number, each in _TYPES.items() if each == name)


def cuda(index: int) -> int:
    return index << 8 | CUDA


def one_name(device: int) -> int:
    """Gives a device its one spelling, as core/common.c does: the CPU has no index, and `hip` becomes `cuda`.

    ROCm's allocator calls a GPU `hip`, and its tensors call it `cuda`.
    """
    kind, index = device & 0xFF, device >> 8
    if kind == CPU:
        return CPU
    return cuda(index) if kind == HIP else device


def common_numbers(processes: Mapping[Key, Process]) -> dict[tuple[Key, int], int]:
    """Gives each GPU one number, as every process may have its own cuda:0. The first to use a number keeps it.

    The result is by process and that process's own number.
    """
    identities = {
        (key, gpu.device): gpu.uuid or (process.host, gpu.visible_as)
        for key, process in sorted(processes.items(), key=lambda item: item[1].rank or 0)
        for gpu in process.gpus
    }
    numbers: dict[object, int] = {}
    for (_, device), identity in identities.items():
        if identity not in numbers and device not in numbers.values():
            numbers[identity] = device
    taken = set(numbers.values())
    free = itertools.chain((cuda(n) for n in range(_NO_INDEX) if cuda(n) not in taken), itertools.repeat(ANY_GPU))
    for identity in identities.values():
        if not numbers.get(identity):
            numbers[identity] = next(free)
    return {place: numbers[identity] for place, identity in identities.items()}
