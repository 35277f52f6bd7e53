"""Measures the time to name addresses in libtorch_cpu."""

import importlib.util
import os
import random
import time
from pathlib import Path

from symbolizer.debug_files import Library
from symbolizer.elf import ElfFile
from symbolizer.native import Resolver


def run(folder):
    os.environ["TENSORSNOOP_CACHE_DIR"] = str(folder / "symbols")
    path = str(Path(importlib.util.find_spec("torch").origin).with_name("lib") / "libtorch_cpu.so")
    with ElfFile.open(path) as elf:
        code, build_id = elf.section(".text"), elf.build_id
    addresses = random.Random(0).sample(range(code.address, code.address + code.size), 10_000)
    print("\nseconds to resolve 10,000 addresses in libtorch_cpu")
    for state in ("cold", "warm"):
        began = time.monotonic()
        resolver = Resolver(Library(path, build_id, path))
        named = sum(map(bool, resolver.resolve(addresses).places))
        print(f"  {state:<6}{time.monotonic() - began:6.2f}  ({named:,} are in a function)")
        resolver.close()
    del os.environ["TENSORSNOOP_CACHE_DIR"]
