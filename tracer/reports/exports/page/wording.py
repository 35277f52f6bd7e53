"""Turns text from a trace into what the page may hold."""

from tracer.reports.parts.text import clean

_LONGEST = 240


def shown(words: str | None) -> str | None:
    if words is None:
        return None
    words = clean(words)
    return words if len(words) <= _LONGEST else f"{words[:_LONGEST]}…"
