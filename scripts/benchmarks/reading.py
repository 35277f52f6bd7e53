"""The speed of `census`, and the time and memory of `why`."""

import json
import os
import subprocess
import sys
import time

from harness import COMMAND, Started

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


def timed(command, *target_arguments):
    target = Started([sys.executable, "-c", TARGET, *target_arguments])
    try:
        target.out.until("READY")
        began = time.monotonic()
        reader = subprocess.Popen([*COMMAND, command, "-p", str(target.pid), "--json"], stdout=subprocess.PIPE)
        answer = json.load(reader.stdout)
        return answer, time.monotonic() - began, os.wait4(reader.pid, 0)[2].ru_maxrss * 1024
    finally:
        target.kill()


def run():
    answer, seconds, _ = timed("census", 256, 0)
    scanned = answer["scanned_bytes"] / 1e9
    print(f"\ncensus: {scanned:.1f} GB scanned at {scanned / answer['scan_seconds']:.1f} GB/s, {seconds:.1f} s in all")
    for count in (1_000_000, 10_000_000):
        answer, seconds, rss = timed("why", 0, count)
        print(f"why: {answer['python_objects']:,} objects in {seconds:.1f} s and {rss / 1e6:.0f} MB", flush=True)
