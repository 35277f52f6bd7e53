"""Gives the rows of every process the same number for the same GPU."""

from collections.abc import Mapping

import numpy as np

from tracer.model.definitions import Gpu, Process
from tracer.model.devices import ANY_GPU, common_numbers
from tracer.model.tables import Table


class GpuNumbers:
    def __init__(self, processes: Mapping[int, Process]) -> None:
        numbers = common_numbers(processes)
        # By the common number: each process that uses the GPU, and what it knows of it.
        self.users: dict[int, dict[int, Gpu]] = {device: {} for device in sorted(numbers.values())}
        for number, process in processes.items():
            for gpu in process.gpus:
                self.users[numbers[number, gpu.device]][number] = gpu
        self.moved = {place: device for place, device in numbers.items() if place[1] != device}
        # A call that names no GPU can mean only one in a process that uses only one.
        only = {(n, ANY_GPU): numbers[n, each.gpus[0].device] for n, each in processes.items() if len(each.gpus) == 1}
        self._changes = self.moved | only
        self._changing = sorted({device for _, device in self._changes})

    def renumber(self, rows: Table) -> None:
        if self._changes and {"process", "device"} <= set(rows.dtype.names or ()):
            chosen = np.flatnonzero(np.isin(rows["device"], self._changing))
            places = rows["process"][chosen].astype(np.int64) << 16 | rows["device"][chosen]
            distinct, codes = np.unique(places, return_inverse=True)
            devices = [self._changes.get(divmod(each, 1 << 16), each & 0xFFFF) for each in distinct.tolist()]
            rows["device"][chosen] = np.array(devices, np.uint16)[codes]
