"""Starts jobs on a GPU: a real one under scripts/gpu-check, and otherwise the stand-in of scripts/build-standin."""

import os
import pickle
import sys
from pathlib import Path

from harness import TESTS, Started

MIB = 1 << 20
JOBS = TESTS / "gpu"
# scripts/gpu-check sets this.
DEVICE = os.environ.get("TENSORSNOOP_TEST_DEVICE", "cuda:0")
STANDIN = (
    None
    if "TENSORSNOOP_TEST_DEVICE" in os.environ
    else Path(os.environ.get("TENSORSNOOP_TEST_STANDIN", TESTS.parent / ".standin"))
)
PYTHON = STANDIN / "bin/python" if STANDIN else Path(sys.executable)
EXPANDABLE, ASYNC = "expandable_segments:True", "backend:cudaMallocAsync"


class Gpu:
    """Starts jobs that share the same GPUs, and recorders that see those GPUs through NVML."""

    def __init__(self, live):
        self.live, self.ledger = live, live.folder / "ledger"
        self.environment = {key: value for key, value in os.environ.items() if not key.endswith("_ALLOC_CONF")}
        if STANDIN:
            self.environment |= {"STANDIN_LEDGER": str(self.ledger), "LD_LIBRARY_PATH": str(STANDIN / "nvml")}

    def environment_with(self, allocator="", **more):
        return self.environment | {"PYTORCH_CUDA_ALLOC_CONF": allocator} | more

    def start(self, program, *arguments, **settings):
        command = [PYTHON, JOBS / program, *arguments]
        return self.live.ready(self.live.keep(Started(command, env=self.environment_with(**settings))))

    def start_code(self, code):
        return self.live.ready(self.live.keep(Started([PYTHON, "-c", code], env=self.environment)))

    def record(self, job, *options):
        return self.live.record(job, *options, env=self.environment)

    def trace(self, job, request, *options):
        return self.live.trace(job, request, *options, env=self.environment)

    def run(self, program, *arguments, **settings):
        """Records a program from its start to its end, and gives the recorder."""
        recording = self.live.launch("--", PYTHON, JOBS / program, *arguments, env=self.environment_with(**settings))
        recording.wait()
        return recording


def exported_snapshot(trace):
    path = trace.path.with_suffix(".pickle")
    trace.text("export", "--device", "cuda", "-f", "snapshot", "-o", path)
    return pickle.loads(path.read_bytes())


def layout(segments):
    """Reduces segments to the fields that PyTorch's snapshots and ours both have. Streams are numbered in order."""
    streams = {0: 0}
    return [
        (
            *(each[name] for name in ("address", "total_size", "allocated_size", "segment_type", "is_expandable")),
            streams.setdefault(each["stream"], len(streams)),
            [(block["address"], block["size"], block["state"]) for block in each["blocks"]],
        )
        for each in sorted(segments, key=lambda each: each["address"])
    ]
