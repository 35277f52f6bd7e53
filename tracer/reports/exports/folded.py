"""Writes folded stacks: one line for each stack, outermost frame first, then its amount."""

import functools
import re
from collections import Counter
from collections.abc import Iterator

from tracer.analysis.memory.stack_sums import Measure, stack_sums
from tracer.analysis.replay.view import View
from tracer.model.definitions import Frame
from tracer.reports.parts.call_paths import call_path, location
from tracer.reports.parts.text import clean


def _label(frame: Frame) -> str:
    name, where = (frame.name or "").strip() or "[unknown]", location(frame)
    label = clean(f"{name} ({where})" if where else name).replace(";", r"\x3b")
    # FlameGraph would read a number at the end as the first column of a differential graph.
    return re.sub(r" (?=[\d.]+$)", r"\\x20", label)


def folded(view: View, measure: Measure) -> Iterator[bytes]:
    label, by_stack, by_path = functools.cache(_label), Counter[int](), Counter[tuple[str, ...]]()
    for (stack, *_), (_, amount) in stack_sums(view, measure)[0].items():
        by_stack[stack] += amount
    for stack, amount in (+by_stack).items():
        by_path[tuple(map(label, reversed(call_path(view, stack))))] += amount
    for path, amount in sorted(by_path.items()):
        yield f"{';'.join(path)} {amount}\n".encode()
