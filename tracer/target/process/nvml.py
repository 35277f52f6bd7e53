"""Asks NVIDIA's driver what each process has, where there is such a driver."""

import functools
from collections import Counter

import pynvml

from tracer.failures import survived


@functools.cache
def _is_present() -> bool:
    with survived("start NVML", pynvml.NVMLError):
        pynvml.nvmlInit()
        return True
    return False


def bytes_by_pid() -> Counter[int]:
    """Sums over all GPUs, as a process may number them in its own way."""
    used: Counter[int] = Counter()
    with survived("ask NVML what each process has", pynvml.NVMLError):
        for index in range(pynvml.nvmlDeviceGetCount() if _is_present() else 0):
            for each in pynvml.nvmlDeviceGetComputeRunningProcesses(pynvml.nvmlDeviceGetHandleByIndex(index)):
                used[each.pid] += each.usedGpuMemory or 0
        return used
    return Counter()
