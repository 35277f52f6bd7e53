"""Prepares the page's words and tables, from the same results as `leaks` and `report`."""

import itertools
from collections import Counter

from tracer.analysis.leaks.find import Leaks
from tracer.analysis.leaks.leak import Leak, LeakKind
from tracer.analysis.leaks.objects import Fate
from tracer.analysis.memory.stack_sums import StackSums
from tracer.analysis.replay.view import View
from tracer.analysis.time.ops import OpTimes
from tracer.model.definitions import Frame
from tracer.model.devices import device_name
from tracer.reports.commands.leaks import LeaksReport
from tracer.reports.exports.page.wording import shown
from tracer.reports.parts import text
from tracer.reports.parts.header import Header
from tracer.reports.parts.heap import holder_text
from tracer.reports.parts.holders import advice, describe
from tracer.reports.parts.shared import Json
from tracer.reports.parts.verdict import verdict_lines

_MOST_LEAKS = 25
_MOST_OPS = 200
_MOST_LINES = 400
_MOST_DETAILS = 3


def _place(frame: Frame | None) -> str | None:
    name = (frame and frame.name) or "[no frames]"
    return shown(f"{text.short_path(frame.file)}:{frame.line} in {name}" if frame and frame.file else name)


def _leak_json(view: View, leak: Leak) -> Json:
    frame = view.sites.frame(leak.stack)
    texts = (describe(each) if leak.is_of_tensors else holder_text(view, leak, each.path) for each in leak.holders())
    holders = [{"text": shown(own), "advice": shown(advice(h))} for own, h in zip(texts, leak.holders(), strict=True)]
    where = " and ".join(map(device_name, leak.devices)) if leak.is_of_tensors else f"cpu ({leak.domain.name.lower()})"
    return {
        **{"kind": leak.kind, "device": where, "live_bytes": leak.live_bytes},
        **{"live_blocks": leak.live_blocks, "bytes_per_second": round(leak.bytes_per_second)},
        "place": _place(frame),
        "source": shown(frame.source if frame else None),
        "ops": shown(text.chain(view.definitions.stacks[leak.stack])),
        "callers": list(map(_place, view.sites.callers(leak.stack)[:_MOST_DETAILS])),
        "holders": holders[:_MOST_DETAILS] if view.definitions.recording.holders else None,
    }


def growing(found: Leaks | None) -> list[Leak]:
    return [leak for leak in found.sites[:_MOST_LEAKS] if leak.kind is not LeakKind.LEVELLED_OFF] if found else []


def ops_json(view: View, allocated: StackSums, op_times: OpTimes) -> Json:
    """An op's bytes are those allocated within it, and in the ops that it calls."""
    sizes, times = Counter[str](), {op.name: op.sums for op in op_times.result()}
    for (stack, *_), (_, size) in sorted(allocated.result().items()):
        sizes.update(dict.fromkeys(view.definitions.stacks[stack].ops or (), size))
    names = list(dict.fromkeys([*times, *(name for name, _ in sizes.most_common())]))
    rows = [{"name": shown(name), "bytes": sizes[name], **times.get(name, {})} for name in names[:_MOST_OPS]]
    return {"rows": rows, "count": len(names), "timed": bool(times)}


def findings_json(view: View, found: Leaks | None) -> Json:
    """`found` is None for a recording that has no allocations."""
    header = itertools.islice(Header(view, found.overview if found else None, not found).lines(), _MOST_LEAKS)
    verdict = verdict_lines(view, found) if found else ["This recording has clock samples, and no allocations."]
    report = itertools.islice(LeaksReport(view, found, _MOST_LEAKS).lines(), _MOST_LINES) if found else ()
    leaks, survivors = found.sites if found else [], found.objects.survivors if found and found.objects else []
    piles = [each for each in survivors if each.fate is Fate.ACCUMULATING and not each.by_torch]
    return {
        "notes": [shown(line.removeprefix("# ")) for line in header],
        "verdict": list(map(shown, verdict)),
        "text": list(map(shown, report)),
        "leaks": [_leak_json(view, leak) for leak in leaks[:_MOST_LEAKS]],
        "leak_count": len(leaks),
        "objects": [
            {"place": _place(view.sites.frame(each.stack)), "count": each.count} for each in piles[:_MOST_LEAKS]
        ],
    }
