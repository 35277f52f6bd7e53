"""No GPU is needed to see that the CUDA allocator calls the functions that have our probes."""

import re
import subprocess
from pathlib import Path

from building import tool
from conftest import TARGET_PYTHON


def test_the_caching_allocator_reports_its_blocks_and_its_failures_to_libc10():
    script = "import torch; print(torch.__file__)"
    folder = Path(subprocess.run([TARGET_PYTHON, "-c", script], capture_output=True, text=True).stdout.strip()).parent
    listing = tool("objdump", "-d", "-C", "--no-show-raw-insn", folder / "lib/libc10_cuda.so")
    callers = {"reportMemoryUsageToProfiler": set(), "reportOutOfMemoryToProfiler": set()}
    for function in listing.split("\n\n"):
        for callee, found in callers.items():
            if re.search(rf"\t(call|jmp|bl?)\s.*<c10::{callee}", function):
                found.add(function.partition("\n")[0])
    print(callers)
    memory, failures = (" ".join(found) for found in callers.values())
    assert re.search(r"CachingAllocator::(malloc|alloc_found_block)", memory)
    assert re.search(r"CachingAllocator::free", memory)
    assert re.search(r"CachingAllocator::malloc", failures)
    # The call is to the exported function, and not to a copy of it.
    assert re.search(r" U c10::reportMemoryUsageToProfiler", tool("nm", "-DC", folder / "lib/libc10_cuda.so"))
