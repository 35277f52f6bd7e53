"""Renders the opening of `leaks`: the answer, what grew, and what to try."""

from collections.abc import Iterator

from tracer.analysis.leaks.answer import DEFAULT_MIN_GROWTH
from tracer.analysis.leaks.find import Leaks
from tracer.analysis.leaks.verdict import Verdict
from tracer.analysis.replay.view import View
from tracer.model.causes import ARENAS
from tracer.model.codes import HEAP_DOMAINS
from tracer.model.devices import CPU, device_name
from tracer.reports.parts import text
from tracer.reports.parts.answer import PART_TITLES, evidence, headline
from tracer.reports.parts.fitting import paragraph
from tracer.reports.parts.gpus import detail_lines
from tracer.reports.parts.refusals import refusal_lines
from tracer.reports.parts.shared import Json, site_text

_NOT_TENSORS = "Python objects, NumPy arrays or a library's memory, not tensors"
STILL_FILLING = "A cache that is still filling looks the same, as does an epoch longer than the recording."
# Each is shown only where the verdict has evidence of that cause.
PART_ADVICE = {
    "shared": "Batches from DataLoader workers that are kept each hold a mapping and a descriptor: keep a .clone().",
    "heap_in_use": f"{_NOT_TENSORS}: `record --heap` finds the lines.",
    "heap_free": (
        "Small blocks that are kept split glibc's heap, so freed space is not reused. Keep Python numbers or fill one "
        "large tensor, call malloc_trim(0), set MALLOC_MMAP_THRESHOLD_=65536, or preload jemalloc or tcmalloc."
    ),
    "workers_private": (
        "A forked worker copies each page whose Python objects it reads. Keep the dataset in NumPy or Arrow arrays."
    ),
    "untraced_shared": "Pinned blocks that were freed, which PyTorch keeps, or what a library has pinned or shared.",
    "other": "Mapped files, such as libraries and data sets. The kernel can reclaim these.",
}
_BETWEEN_WINDOWS = "Memory that is no tensor, or tensors that fell between the windows: a larger --budget tells which."
_TENSOR_HEAP = "Tensors that were freed, whose memory their allocator keeps, or memory that is no tensor."
_MORE = "Blocks that are seldom taken need a longer recording, or a larger --heap-budget."
_NOT_FOUND = f"No line was seen to keep it. {_MORE}"
_IN_USE = ("heap_in_use", "workers_private", "untraced_shared")
_FILES = 3


def _signed(size: int) -> str:
    return f"{'+' if size >= 0 else ''}{text.size(size)}"


def _level(first_and_last: tuple[int | None, int]) -> str:
    first, last = first_and_last
    return text.size(last) + ("" if first is None else f" ({_signed(last - first)})")


def verdict_json(found: Leaks) -> Json:
    if (verdict := found.verdict) is None:
        return {"growth": None, "growth_within": None, "explained_bytes": None, "devices": [], "driver_bytes": None}
    devices = [
        {"device": device_name(device)}
        | {f"{name}_bytes": last for name, (_, last) in levels.items()}
        | {f"{name}_growth": None if first is None else last - first for name, (first, last) in levels.items()}
        for device, levels in verdict.devices.items()
    ]
    driver = verdict.driver[1] if verdict.driver else None
    # The parts of `growth` add up to its total, so a finer part is within one of them.
    growth = verdict.growth | {"total": verdict.total}
    within = {"pinned_tensors": verdict.pinned_bytes, "untraced_shared": growth.pop("untraced_shared")}
    growth["other"] += within["untraced_shared"]
    within |= {each.name.lower(): found.listed_growth(each) for each in HEAP_DOMAINS}
    return {
        "growth": growth,
        "growth_within": within,
        "explained_bytes": found.explained_bytes,
        "devices": devices,
        "driver_bytes": driver,
    }


def _comment(view: View, found: Leaks, verdict: Verdict, part: str) -> str:
    size, findings = verdict.growth[part], found.findings
    if part in _IN_USE and (listed := found.listed_growth(*HEAP_DOMAINS)):
        return "The lines are below." if 2 * listed >= size else f"The lines below have {text.size(listed)}. {_MORE}"
    if part == "other" and found.mapped_files:
        named = (f"{text.short_path(each.path)} ({_signed(each.growth_bytes)})" for each in found.mapped_files[:_FILES])
        return f"Pages of mapped files: {', '.join(named)}. They are reclaimable, and no leak."
    if part == "heap_free" and verdict.has_many_arenas and not findings.leaks:
        return ARENAS.cure
    if part == "heap_free" and part in verdict.causes and findings.leaks:
        return "The blocks that are kept split glibc's heap, so mend the lines below first."
    if part == "heap_in_use" and part in verdict.answers and verdict.has_tensor_heap:
        return _TENSOR_HEAP
    if part == "heap_in_use" and part in verdict.causes and (view.has_heap or view.has_gaps):
        return _NOT_FOUND if view.has_heap else _BETWEEN_WINDOWS
    if part in verdict.causes:
        return PART_ADVICE[part]
    if part == "tensors":
        own = (each for each in (*findings.sites, *findings.suspects) if each.is_of_tensors)
        listed = round(sum(each.grown_bytes for each in own if each.device == CPU))
        if 2 * listed >= size:
            pinned = f"{text.size(verdict.pinned_bytes)} is pinned memory. " if verdict.pinned_bytes else ""
            return f"{pinned}The lines are below."
        is_warm_up = not found.is_filtered and 2 * findings.warm_up_bytes >= size
        lines = f" The lines below have {text.size(listed)}." if listed else ""
        return (("Most were taken once, as in a warm-up." if is_warm_up else "") + lines).strip()
    if part == "heap_free":
        return "It is free, and kept for later blocks."
    objects = sum(each.cost - each.grown_bytes for each in findings.leaks)
    if part == "heap_in_use" and 2 * objects >= size:
        return "The objects of the tensors below."
    # Growth that is in doubt is described, and gets no advice.
    return f"{_NOT_TENSORS}." if part == "heap_in_use" and part in verdict.answers and not view.has_gaps else ""


def growth_rows(view: View, found: Leaks, verdict: Verdict) -> list[tuple[str, str, str]]:
    """Gives a size, a title and a comment for each part that changed, or nothing if the host hardly grew."""
    largest, least = max(verdict.growth.values()), max(1, min(found.findings.min_growth, DEFAULT_MIN_GROWTH))
    if largest < least or (verdict.total <= 0 and not found.sites):
        return []
    return [
        (_signed(size), PART_TITLES[part], _comment(view, found, verdict, part) if 4 * size >= largest else "")
        for part, size in sorted(verdict.growth.items(), key=lambda item: -item[1])
        if 100 * abs(size) >= largest or part == "tensors"
    ]


def growth_heading(verdict: Verdict, has_rows: bool) -> str:
    span, total = text.duration(verdict.end_ns - verdict.start_ns), verdict.total
    change = f"grew by {text.size(total)}" if total > 0 and has_rows else f"changed by {_signed(total)}"
    return f"Host memory {change} in {span}{':' if has_rows else '.'}"


def _host_lines(view: View, found: Leaks, verdict: Verdict) -> Iterator[str]:
    rows, total = growth_rows(view, found, verdict), verdict.total
    yield growth_heading(verdict, bool(rows))
    if not rows:
        return
    for size, title, comment in rows:
        yield from paragraph(text.clean(comment), f"  {size:>11}  {title + '  ':<27}")
    # A line that keeps a GPU's tensors has only their objects here, which would read as if it explained little.
    is_on_host = any(each.device == CPU for each in (*found.sites, *found.findings.suspects))
    if total > 0 and is_on_host and not found.is_filtered and found.explained_bytes:
        yield f"  The lines below explain {found.explained_bytes / total:.0%} of it."
    if not verdict.knows_heap:
        yield "  The process does not use glibc's malloc, so its freed heap counts as in use."
    elif verdict.has_tensor_heap:
        yield "  Its tensors do not come from glibc's malloc, as on arm64, so what they have freed counts as in use."


def _gpu_lines(found: Leaks, verdict: Verdict) -> Iterator[str]:
    accounts = {each.device: each for each in found.gpus.accounts()}
    for device, levels in verdict.devices.items():
        parts = [f"{_level(level)} {name}" for name, level in levels.items()]
        if account := accounts.get(device):
            beyond = ((account.outside, "outside PyTorch"), (account.other_processes, "in other processes"))
            parts += (f"{text.size(size)} {where}" for size, where in beyond if size)
        yield f"{device_name(device)}: {', '.join(parts)}"
    if verdict.driver and all(each.outside is None for each in accounts.values()):
        yield f"The GPU driver counts {_level(verdict.driver)}, with contexts and other libraries' memory."


def verdict_lines(view: View, found: Leaks) -> Iterator[str]:
    """An out-of-memory error that ended the job comes ahead of the answer on leaks, and any other after it."""
    explained = [each for each in found.overview.examined if each.diagnosis]
    for each in explained:
        if each.is_fatal:
            yield from (*refusal_lines(view, each), "")
    yield headline(found.answer, evidence(found, view.sites))
    if found.hidden:
        worst, more = found.hidden[0], len(found.hidden) - 1
        others = f", and {text.counted(more, 'other line')} too" if more else ""
        site, rate = site_text(view.sites, worst.stack), text.size(worst.cost_per_second)
        yield f"Outside the filters, {site} leaks {rate}/s{others}."
    if found.verdict:
        yield from _host_lines(view, found, found.verdict)
        yield from _gpu_lines(found, found.verdict)
    yield from detail_lines(found.gpus)
    for each in explained:
        if not each.is_fatal:
            yield from ("", *refusal_lines(view, each))
