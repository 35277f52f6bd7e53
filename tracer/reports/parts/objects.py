"""Renders the part of `leaks` about tensor objects."""

from collections.abc import Iterator

from tracer.analysis.leaks.objects import Fate, Objects, Survivors
from tracer.analysis.replay.view import View
from tracer.reports.parts import text
from tracer.reports.parts.shared import Json, frame_json, site_json, site_text

_FRAMES_SHOWN = 3
_HEADINGS = {
    (Fate.ACCUMULATING, False): "Tensor objects that pile up (meta and fake ones own no bytes):",
    (Fate.ACCUMULATING, True): "Those that PyTorch made for itself, in its caches or in state that others pin:",
    (Fate.KEPT, False): "Those that were made at one time and stay:",
    (Fate.KEPT, True): "Those that PyTorch made for itself at one time, as for a cache:",
}


def objects_json(view: View, found: Objects | None) -> Json:
    if found is None:
        return {"objects": None, "young_objects": None}
    objects = [
        site_json(view, each.stack)
        | {"count": each.count, "kind": each.fate, "by_torch": each.by_torch, "pids": sorted(each.pids)}
        | {"stack": [frame_json(frame) for frame in view.sites.frames(each.stack)]}
        for each in found.survivors
    ]
    return {"objects": objects, "young_objects": found.too_young}


def _describe(view: View, each: Survivors) -> Iterator[str]:
    site, frames = view.sites.frame(each.stack), view.sites.frames(each.stack)
    source = f": {site.source}" if site and site.source else ""
    yield f"{each.count:>9,}  {site_text(view.sites, each.stack)}{source}"
    if each.fate is Fate.ACCUMULATING:
        inner = frames[: frames.index(site) if site in frames else 0][:_FRAMES_SHOWN]
        ops = text.chain(view.definitions.stacks[each.stack])
        details = [f"in {ops}"] if ops else []
        details += [f"made by {text.place(frame)}" for frame in inner[:1]]
        details += [f"   from {text.place(frame)}" for frame in inner[1:]]
        details += [f"called from {text.place(frame)}" for frame in view.sites.callers(each.stack)[:_FRAMES_SHOWN]]
        yield from (f"{'':13}{detail}" for detail in details)


def objects_lines(view: View, found: Objects, within: str | None, limit: int) -> Iterator[str]:
    if not found.survivors:
        yield from ("", f"No tensor object outlived {within}." if within else "No tensor objects were left behind.")
    for kind, heading in _HEADINGS.items():
        if listed := [each for each in found.survivors if (each.fate, each.by_torch) == kind]:
            is_first = listed[0] is found.survivors[0]
            yield from ("", heading.replace("Those", "Tensor objects") if is_first else heading)
            for each in listed[:limit]:
                yield from _describe(view, each)
            yield from text.more(len(listed) - limit)
    if found.survivors and view.selection.devices:
        yield "Objects whose device is unknown, such as meta and fake ones, are listed under every --device."
    if found.survivors and found.too_young:
        yield f"{found.too_young:,} more were alive at the end, and are too young to tell."
