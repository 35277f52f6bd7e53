"""The page's words and tables. The verdict and the leaks are those of `leaks`, so that the two agree."""

import itertools
from collections import Counter

from tracer.analysis.leaks.exact import DEFAULT_MIN_GROWTH, Kind
from tracer.analysis.leaks.objects import Fate
from tracer.analysis.memory.stack_sums import Measure, stack_sums
from tracer.analysis.memory.usage import find_op_times
from tracer.analysis.replay.view import View
from tracer.reports.commands.leaks import LeaksReport
from tracer.reports.commands.why import advice, describe
from tracer.reports.exports.page.wording import shown
from tracer.reports.parts import text
from tracer.reports.parts.header import Context, Json

_MOST_LEAKS = 25
_MOST_OPS = 200
_MOST_LINES = 400
_MOST_DETAILS = 3


def _place(frame: Json) -> str:
    name = frame["name"] or "[no frames]"
    return f"{text.short_path(frame['file'])}:{frame['line']} in {name}" if frame["file"] else name


def _holder(holder: Json) -> Json:
    tip = advice(holder["path"], holder["kind"], holder["bytes"], holder["viewed_bytes"])
    what = describe(holder["path"], holder["bytes"], holder["count"], holder["viewed_bytes"])
    return {"text": shown(what), "advice": shown(tip)}


def _leak(site: Json) -> Json:
    return {
        **{key: site[key] for key in ("kind", "device", "live_bytes", "live_blocks", "bytes_per_second")},
        "place": shown(_place(site)),
        "source": shown(site["source"]),
        "ops": shown(" > ".join(filter(None, [site["node"], *(site["ops"] or ())]))),
        "callers": [shown(_place(caller)) for caller in site["callers"][:_MOST_DETAILS]],
        "holders": None if site["holders"] is None else list(map(_holder, site["holders"][:_MOST_DETAILS])),
    }


class Findings:
    def __init__(self, view: View) -> None:
        self._view = view
        report = LeaksReport(view, DEFAULT_MIN_GROWTH, _MOST_LEAKS) if view.definitions.recording.memory else None
        self._report = report.json() if report else {"sites": [], "objects": None}
        self._lines = list(itertools.islice(report.lines(), _MOST_LINES)) if report else []
        self.growing = [site for site in self._report["sites"][:_MOST_LEAKS] if site["kind"] != Kind.LEVELLED_OFF]

    def _verdict(self) -> list[str]:
        """The first paragraph of `leaks` that is not a comment."""
        lines = itertools.dropwhile(lambda line: not line or line.startswith("#"), self._lines)
        return list(itertools.takewhile(bool, lines)) or ["This recording has clock samples, and no allocations."]

    def _ops(self) -> Json:
        """Bytes are those allocated within an op, and in the ops that it calls."""
        view, allocated = self._view, Counter[str]()
        for (stack, *_), (_, size) in stack_sums(view, Measure.ALLOCATED).items():
            allocated.update(dict.fromkeys(view.definitions.stacks[stack].ops or (), size))
        times = {name: sums for name, _, sums in find_op_times(view)} if view.definitions.recording.ops else {}
        names = list(dict.fromkeys([*times, *(name for name, _ in allocated.most_common())]))
        rows = [{"name": shown(name), "bytes": allocated[name], **times.get(name, {})} for name in names[:_MOST_OPS]]
        return {"rows": rows, "count": len(names), "timed": bool(times)}

    def json(self) -> Json:
        ops, objects = self._ops(), self._report["objects"] or []
        objects = [each for each in objects if each["kind"] == Fate.ACCUMULATING and not each["by_torch"]]
        notes = [line.removeprefix("# ") for line in itertools.islice(Context(self._view).lines(), _MOST_LEAKS)]
        return {
            "notes": list(map(shown, notes)),
            "verdict": list(map(shown, self._verdict())),
            "text": list(map(shown, self._lines)),
            "leaks": list(map(_leak, self._report["sites"][:_MOST_LEAKS])),
            "leak_count": len(self._report["sites"]),
            "objects": [{"place": shown(_place(each)), "count": each["count"]} for each in objects[:_MOST_LEAKS]],
            "ops": ops,
        }
