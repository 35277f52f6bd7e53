"""Waits for the GPU, which spin."""

import json

from gpus import JOBS
from harness import eventually, marked_line, output_of

CASE = JOBS / "cases/reads_each_step.py"


def test_the_line_that_waits_for_the_gpu_is_named_though_its_thread_never_blocks_there(gpu):
    job = gpu.start(CASE, STANDIN_KERNEL_US="5000")
    report = gpu.record(job, "--wall", "-d", 2).finish().json("report")
    finding = report["findings"][0]
    assert (finding["cause"], finding["file"], finding["line"]) == ("gpu_sync", str(CASE), marked_line(CASE))
    assert report["wall"]["processes"][0]["steps"] > 1

    def waiting():
        (process,) = json.loads(output_of("stacks", "--json", "-p", job.pid))["processes"]
        return [thread for thread in process["threads"] if thread["waits_for"] == "gpu"]

    assert eventually(waiting)[0]["stack"][0]["line"] == marked_line(CASE)
