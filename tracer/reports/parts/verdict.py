"""Renders the opening of `leaks`: the answer, what grew, and what to try."""

import textwrap
from collections.abc import Iterator

from tracer.analysis.leaks.answer import DEFAULT_MIN_GROWTH
from tracer.analysis.leaks.find import Leaks
from tracer.analysis.leaks.verdict import Verdict
from tracer.analysis.replay.view import View
from tracer.model.devices import CPU, device_name
from tracer.reports.parts import text
from tracer.reports.parts.answer import PART_TITLES, evidence, headline
from tracer.reports.parts.shared import Json, site_text

# Each is shown only where the verdict has evidence of that cause.
_ADVICE = {
    "shared": "Batches from DataLoader workers that are kept each hold a mapping and a descriptor: keep a .clone().",
    "heap_in_use": "Python objects, NumPy arrays or a library's memory, and no tensors: try memray or tracemalloc.",
    "heap_free": (
        "Small blocks that are kept split glibc's heap, so freed space is not reused. Keep Python numbers or fill one "
        "large tensor, call malloc_trim(0), set MALLOC_MMAP_THRESHOLD_=65536, or preload jemalloc or tcmalloc."
    ),
    "workers_private": (
        "A forked worker copies each page whose Python objects it reads. Keep the dataset in NumPy or Arrow arrays."
    ),
    "other": "Mapped files, such as libraries and data sets. The kernel can reclaim these.",
}
_BETWEEN_WINDOWS = "Memory that is no tensor, or tensors that fell between the windows: a larger --budget tells which."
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


def _comment(view: View, found: Leaks, verdict: Verdict, part: str) -> str:
    size, findings = verdict.growth[part], found.findings
    if part == "heap_free" and part in verdict.causes and findings.leaks:
        return "The blocks that are kept split glibc's heap, so mend the lines below first."
    if part in verdict.causes:
        return _BETWEEN_WINDOWS if part == "heap_in_use" and view.has_gaps else _ADVICE[part]
    if part == "tensors":
        listed = sum(each.grown_bytes for each in (*findings.sites, *findings.suspects) if each.device == CPU)
        if 2 * listed >= size:
            return "The lines are below."
        is_warm_up = not found.is_filtered and 2 * findings.warm_up_bytes >= size
        lines = f" The lines below have {text.size(listed)}." if listed else ""
        return (("Most were taken once, as in a warm-up." if is_warm_up else "") + lines).strip()
    if part == "heap_free":
        return "It is free, and kept for later blocks."
    objects = sum(each.cost - each.grown_bytes for each in findings.leaks)
    return "The objects of the tensors below." if part == "heap_in_use" and 2 * objects >= size else ""


def _host_lines(view: View, found: Leaks, verdict: Verdict) -> Iterator[str]:
    span, total = text.duration(verdict.end_ns - verdict.start_ns), verdict.total
    largest = max(verdict.growth.values())
    if largest < max(1, min(found.findings.min_growth, DEFAULT_MIN_GROWTH)) or (total <= 0 and not found.sites):
        yield f"Host memory changed by {_signed(total)} in {span}."
        return
    yield f"Host memory {f'grew by {text.size(total)}' if total > 0 else f'changed by {_signed(total)}'} in {span}:"
    for part, size in sorted(verdict.growth.items(), key=lambda item: -item[1]):
        if 100 * abs(size) >= largest or part == "tensors":
            start = f"  {_signed(size):>11}  {PART_TITLES[part]:<27}"
            comment = _comment(view, found, verdict, part) if 4 * size >= largest else ""
            yield from textwrap.wrap(start + comment, _WIDTH, subsequent_indent=" " * len(start))
    if not verdict.knows_heap:
        yield "  The process does not use glibc's malloc, so its freed heap counts as in use."


def verdict_lines(view: View, found: Leaks) -> Iterator[str]:
    yield headline(found.answer, evidence(found, view.sites))
    if found.hidden:
        worst, more = found.hidden[0], len(found.hidden) - 1
        others = f", and {text.counted(more, 'other line')} too" if more else ""
        site, rate = site_text(view.sites, worst.stack), text.size(worst.cost_per_second)
        yield f"Outside the filters, {site} leaks {rate}/s{others}."
    if (verdict := found.verdict) is None:
        return
    yield from _host_lines(view, found, verdict)
    for device, levels in verdict.devices.items():
        yield f"{device_name(device)}: " + ", ".join(f"{_level(level)} {name}" for name, level in levels.items())
        if levels.get("reserved", (0, 0))[1] > 2 * levels.get("allocated", (0, 0))[1] + (1 << 30):
            yield "  Most of it is the allocator's cache. If that ends in failures, set expandable_segments:True."
    if verdict.driver:
        yield f"The GPU driver counts {_level(verdict.driver)}, with contexts and other libraries' memory."
