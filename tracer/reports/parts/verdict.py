"""Renders the opening of `leaks`: what grew, and what to try."""

import textwrap
from collections.abc import Iterator

from tracer.analysis.leaks.find import Leaks
from tracer.analysis.leaks.verdict import Verdict
from tracer.model.devices import device_name
from tracer.reports.parts import text
from tracer.reports.parts.shared import Json

_PARTS = {
    "tensors": ("tensors", "The lines are below."),
    "shared": (
        "shared memory",
        "Batches from DataLoader workers that are kept each hold a mapping and a descriptor: keep a .clone().",
    ),
    "heap_in_use": (
        "other heap in use",
        "Python objects, NumPy arrays or a library's memory, and no tensors: try memray or tracemalloc.",
    ),
    "heap_free": (
        "freed heap still resident",
        "Small blocks that are kept split glibc's heap, so freed space is not reused. Keep Python numbers or fill one "
        "large tensor, call malloc_trim(0), set MALLOC_MMAP_THRESHOLD_=65536, or preload jemalloc or tcmalloc.",
    ),
    "workers_private": (
        "workers' private pages",
        "A forked worker copies each page whose Python objects it reads. Keep the dataset in NumPy or Arrow arrays.",
    ),
    "other": ("the rest", "Mapped files, such as libraries and data sets. The kernel can reclaim these."),
}
_NO_LINE = "No line keeps growing, so this is warm-up or the middle of a step; a longer recording tells."
_WIDTH = 110


def _signed(size: int) -> str:
    return f"{'+' if size >= 0 else ''}{text.size(size)}"


def _level(first_and_last: tuple[int | None, int]) -> str:
    first, last = first_and_last
    return text.size(last) + ("" if first is None else f" ({_signed(last - first)})")


def verdict_json(verdict: Verdict | None) -> Json:
    if verdict is None:
        return {"growth": None, "devices": [], "driver_bytes": None}
    devices = [
        {"device": device_name(device)}
        | {f"{name}_bytes": last for name, (_, last) in levels.items()}
        | {f"{name}_growth": None if first is None else last - first for name, (first, last) in levels.items()}
        for device, levels in verdict.devices.items()
    ]
    driver = verdict.driver[1] if verdict.driver else None
    return {"growth": verdict.growth | {"total": verdict.total}, "devices": devices, "driver_bytes": driver}


def verdict_lines(found: Leaks) -> Iterator[str]:
    if (verdict := found.verdict) is None:
        yield "The recording is too short to tell whether the process's memory grew."
        return
    span, total = text.duration(verdict.end_ns - verdict.start_ns), verdict.total
    if total < found.min_growth:
        yield f"Host memory is not growing: {_signed(total)} in {span}."
    else:
        yield f"Host memory grew by {text.size(total)} in {span}:"
        for part, size in sorted(verdict.growth.items(), key=lambda item: -item[1]):
            title, advice = _PARTS[part]
            if 100 * abs(size) >= total or part == "tensors":
                advice = _NO_LINE if part == "tensors" and not found.sites else advice
                start = f"  {_signed(size):>11}  {title:<27}"
                shown = advice if 5 * size >= total else ""
                yield from textwrap.wrap(start + shown, _WIDTH, subsequent_indent=" " * len(start))
        if not verdict.knows_heap:
            yield "  The process does not use glibc's malloc, so its freed heap counts as in use."
    for device, levels in verdict.devices.items():
        yield f"{device_name(device)}: " + ", ".join(f"{_level(level)} {name}" for name, level in levels.items())
        if levels.get("reserved", (0, 0))[1] > 2 * levels.get("allocated", (0, 0))[1] + (1 << 30):
            yield "  Most of it is the allocator's cache. If that ends in failures, set expandable_segments:True."
    if verdict.driver:
        yield f"The GPU driver counts {_level(verdict.driver)}, with contexts and other libraries' memory."
