"""Puts in words what is particular to memory that is no tensor: its types, its native callers and its holders."""

import os
import re
from collections import Counter
from collections.abc import Iterator

from tracer.analysis.leaks.find import Leaks
from tracer.analysis.leaks.leak import Leak
from tracer.analysis.replay.view import View
from tracer.model.codes import Domain
from tracer.model.definitions import Container, Frame, summed
from tracer.model.devices import device_name
from tracer.reports.parts import text
from tracer.reports.parts.containers import container_json, container_text, cures
from tracer.reports.parts.shared import Json, frame_json

DOMAIN_TITLES = {
    Domain.NUMPY: "from NumPy",
    Domain.PYTHON: "in Python objects",
    Domain.MALLOC: "from malloc",
    Domain.MMAP: "from mmap",
}
_GUESS = "the line is a guess: it took more room for Python's objects, which another line may have filled"
_TYPES_SHOWN, _CONTAINERS_SHOWN = 4, 5
_LEAST_TYPE_SHARE = 0.03


def where_text(leak: Leak) -> str:
    if not leak.is_of_tensors:
        return DOMAIN_TITLES.get(leak.domain, "")
    if leak.domain is Domain.PINNED:
        return "of pinned host memory"
    return f"on {len(leak.devices)} GPUs" if leak.devices[2:] else f"on {' and '.join(map(device_name, leak.devices))}"


def _types(view: View, leak: Leak) -> list[tuple[str, float]]:
    """Gives the bytes a second of each type that is known, largest first."""
    rates: Counter[str] = Counter()
    for stack, rate in leak.rates_by_stack().items():
        if kind := view.definitions.stacks[stack].type:
            rates[kind] += round(rate)
    return [(kind, rate) for kind, rate in rates.most_common() if rate >= _LEAST_TYPE_SHARE * leak.bytes_per_second]


def _native_caller(view: View, leak: Leak) -> Frame | None:
    return view.sites.allocator_caller(leak.stack) if leak.domain in (Domain.MALLOC, Domain.MMAP) else None


def _is_guess(view: View, leak: Leak) -> bool:
    return view.definitions.stacks[leak.stack].is_guess


def heap_json(view: View, leak: Leak) -> Json:
    native = _native_caller(view, leak)
    return {
        "types": [{"type": kind, "bytes_per_second": rate} for kind, rate in _types(view, leak)],
        "allocated_by": frame_json(native) if native else None,
        "estimate": leak.interval is not None,
        "site_is_guess": _is_guess(view, leak),
        "known_cause": leak.cause and leak.cause.name,
        "advice": leak.cause and leak.cause.cure,
    }


def heap_lines(view: View, leak: Leak) -> Iterator[str]:
    if kinds := _types(view, leak)[:_TYPES_SHOWN]:
        shares = (f"{re.sub('<.{20,}', '<...>', kind)} ({rate / leak.bytes_per_second:.0%})" for kind, rate in kinds)
        yield f"types: {', '.join(shares)}"
    if native := _native_caller(view, leak):
        library = os.path.basename(native.library or "")
        yield f"allocated by {text.place(native)}" + (f" ({library})" if native.file and library else "")
    if inner := view.sites.inside(leak.stack):
        yield f"within {text.place(inner)}"
    if _is_guess(view, leak):
        yield _GUESS


def holder_text(view: View, leak: Leak, path: str) -> str:
    """One of a large container's many items has no figures of its own, so it is shown with those of that container."""
    processes = {each.process for each in leak.holdings}
    own = [each for each in view.definitions.containers if each.process in processes]
    around = (each.path for each in own if f"{path}[".startswith(f"{each.path}["))
    if (nearest := max(around, key=len, default=None)) is None:
        return path
    whole = container_text(summed([each for each in own if each.path == nearest]))
    return whole if nearest == path else f"{path}, in {whole}"


def _containers(view: View) -> list[Container]:
    own = (each for each in view.definitions.containers if each.process in view.processes)
    return sorted(own, key=lambda each: -each.bytes_per_second)


def grown_json(view: View, found: Leaks) -> Json:
    containers = [{"pid": view.processes[each.process].pid, **container_json(each)} for each in _containers(view)]
    return {
        "containers": containers if view.definitions.recording.holders else None,
        "mapped_files": [each._asdict() for each in found.mapped_files] if view.has_heap else None,
    }


def container_lines(view: View, found: Leaks) -> Iterator[str]:
    """Lists those that grew by enough to matter, and that no line above has as its holder."""
    named = [each.path for leak in found.sites for each in leak.holdings]
    least, told = found.findings.min_growth, {leak.cause for leak in (*found.sites, *found.findings.suspects)}
    others = [c for c in _containers(view) if c.grown_bytes >= least and not any(p.startswith(c.path) for p in named)]
    if others and not found.is_filtered:
        yield from ("", f"{'Other containers' if named else 'Containers'} that grew:")
        for each in others[:_CONTAINERS_SHOWN]:
            who = f"process {view.processes[each.process].pid}: " if len(view.processes) > 1 else ""
            yield f"   {who}{container_text(each)}"
        yield from cures(others[:_CONTAINERS_SHOWN], told)
