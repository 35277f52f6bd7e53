"""Text from a trace, as the page may hold it."""

from tracer.reports.parts.text import clean

_LONGEST = 240


def shown(words: str | None) -> str | None:
    if words is None:
        return None
    words = clean(words)
    return words if len(words) <= _LONGEST else f"{words[:_LONGEST]}…"
