"""Measures the speed of `census`, and the time and memory of `why`."""

import sys

from benchmarks.usage import measured
from harness import Started

TARGET = """
import sys, torch
data = [torch.ones(1 << 22) for _ in range(int(sys.argv[1]))]
class Item:
    def __init__(self, number):
        self.numbers = [number]
items = [Item(number) for number in range(int(sys.argv[2]) // 2)]
for item in items[::100]:
    item.tensor = torch.ones(4)
print("READY", flush=True)
input()
"""


def timed(command, large_tensors=0, objects=0):
    target = Started([sys.executable, "-c", TARGET, large_tensors, objects])
    try:
        target.out.until("READY")
        return measured(command, "-p", target.pid)
    finally:
        target.kill()


def run():
    answer, seconds, _, _ = timed("census", large_tensors=256)
    scanned = answer["scanned_bytes"] / 1e9
    print(f"\ncensus: {scanned:.1f} GB scanned at {scanned / answer['scan_seconds']:.1f} GB/s, {seconds:.1f} s in all")
    for count in (1_000_000, 10_000_000):
        answer, seconds, _, rss = timed("why", objects=count)
        print(f"why: {answer['python_objects']:,} objects in {seconds:.1f} s and {rss / 1e6:.0f} MB", flush=True)
