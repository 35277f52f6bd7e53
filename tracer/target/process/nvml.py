"""Asks NVIDIA's driver what each process has, where there is such a driver."""

from collections import Counter

import pynvml

from tracer.failures import survived


def _bytes_by_pid(handle: object) -> Counter[int]:
    used: Counter[int] = Counter()
    for each in pynvml.nvmlDeviceGetComputeRunningProcesses(handle):
        used[each.pid] += each.usedGpuMemory or 0
    return used


def bytes_by_gpu() -> dict[str, Counter[int]]:
    """Returns each PID's bytes by the GPU's UUID. NVML is shut down again, as a client blocks the reset of a GPU."""
    found = {}
    with survived("ask NVML what each process has", pynvml.NVMLError):
        pynvml.nvmlInit()
        try:
            for index in range(pynvml.nvmlDeviceGetCount()):
                with survived(f"ask NVML about GPU {index}", pynvml.NVMLError):
                    handle = pynvml.nvmlDeviceGetHandleByIndex(index)
                    found[pynvml.nvmlDeviceGetUUID(handle)] = _bytes_by_pid(handle)
        finally:
            pynvml.nvmlShutdown()
    return found
