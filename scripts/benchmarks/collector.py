"""Measures the probes' own run time by the kernel's statistics, and the collector's speed on one core."""

import sys
import time

from benchmarks.twins import start
from benchmarks.usage import bpf_statistics, program_totals
from harness import Recording

from tracer.capture.options import Options
from tracer.capture.session import Session
from tracer.store.output import Output
from tracer.store.writer import Writer
from tracer.target.process.live import LiveProcess


@bpf_statistics()
def probe_times(folder, target):
    print("\nnanoseconds in the allocator's program for each hit on mlp, with the statistics' own 40 or so")
    for options in ([], ["--no-native"], ["--sample-bytes", "512k"]):
        recording = Recording(folder / "trace", ["-p", target.pid, "--no-census", *options]).attached()
        target.ask("measure 1500")
        before = program_totals(recording.pid)
        target.ask("measure 1500")
        after = program_totals(recording.pid)
        recording.stop()
        nanoseconds, hits = after.nanoseconds - before.nanoseconds, after.runs - before.runs
        print(f"  record {' '.join(options):<20}{nanoseconds / hits:6.0f}", flush=True)


def collector_speed(folder, target):
    print("\nthe collector alone, on a ring that mlp has filled")
    for name in ("record", "ops", "tensors"):
        options = Options(ring_bytes=256 << 20, census=False, ops=name != "record", tensors=name == "tensors")
        with Session(options, lambda message: print(message, file=sys.stderr)) as session:
            session.follow(LiveProcess(target.pid), is_root=True)
            while not session.attached or session.attacher.is_searching:
                session.update()
            writer = Writer(Output(str(folder / "trace")), session.definitions, session.collector.checkpoint)
            # The first round learns the stacks.
            for milliseconds in (200, 2500):
                target.ask(f"measure {milliseconds}")
                events, size, began = session.capture.programs.events.pending, writer.size, time.thread_time()
                session.collector.drain(writer.write, last=True)
            rate = events / (time.thread_time() - began) / 1e6
            print(
                f"  {name:<10}{rate:5.1f} million events a second, {(writer.size - size) / events:.1f} bytes each",
                flush=True,
            )


def run(folder):
    target = start("mlp")
    try:
        probe_times(folder, target)
        collector_speed(folder, target)
    finally:
        target.kill()
