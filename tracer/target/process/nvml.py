"""What NVIDIA's driver says that each process has, where there is such a driver."""

import functools
from collections import Counter

import pynvml


@functools.cache
def _is_present() -> bool:
    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError:
        return False
    return True


def bytes_by_pid() -> Counter[int]:
    """Over all GPUs, as a process may number them in its own way."""
    used: Counter[int] = Counter()
    try:
        for index in range(pynvml.nvmlDeviceGetCount() if _is_present() else 0):
            for each in pynvml.nvmlDeviceGetComputeRunningProcesses(pynvml.nvmlDeviceGetHandleByIndex(index)):
                used[each.pid] += each.usedGpuMemory or 0
    except pynvml.NVMLError:
        return Counter()
    return used
