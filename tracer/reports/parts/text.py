"""Formats numbers, names and tables for a terminal."""

import os
from collections.abc import Iterator, Sequence

from tracer.failures import survived
from tracer.model.definitions import Frame, Stack

_BYTE_UNITS = ("KiB", "MiB", "GiB", "TiB", "PiB", "EiB")
_TIME_UNITS = ((3600e9, "h"), (60e9, "min"), (1e9, "s"), (1e6, "ms"), (1e3, "us"))


def clean(text: str) -> str:
    """Escapes a name, which comes from the target and must not move the cursor or start a line."""
    if text.isprintable():
        return text
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text)


def size(count: float) -> str:
    if abs(count) < 1024:
        return f"{count:.0f} B"
    power = min(len(_BYTE_UNITS), (int(abs(count)).bit_length() - 1) // 10)
    return f"{count / 1024**power:.1f} {_BYTE_UNITS[power - 1]}"


def duration(nanoseconds: float | None) -> str:
    if nanoseconds is None:
        return "-"
    scale, unit = next(((scale, unit) for scale, unit in _TIME_UNITS if abs(nanoseconds) >= scale), (1, "ns"))
    return f"{nanoseconds / scale:.{0 if unit == 'ns' else 1}f} {unit}"


def share(part: float, whole: float) -> str:
    return f"{part / whole:.1%}" if whole else "-"


def counted(count: int, one: str, many: str | None = None) -> str:
    return f"{count:,} {one if count == 1 else many or one + 's'}"


def short_path(path: str) -> str:
    for marker in ("/site-packages/", "/dist-packages/"):
        if marker in path:
            return path.rpartition(marker)[2]
    with survived("find the working folder", OSError):
        return path.removeprefix(os.getcwd().rstrip("/") + "/") if os.getcwd() != "/" else path
    return path


def place(frame: Frame | None) -> str:
    if frame is None:
        return "[no frames]"
    name, library = frame.name or "[unknown]", os.path.basename(frame.library or "")
    if frame.file is None:
        return name if name.startswith(library) else f"{name} ({library})"
    return f"{short_path(frame.file)}{'' if frame.line is None else f':{frame.line}'} in {name}"


def chain(stack: Stack) -> str:
    return " > ".join(filter(None, (stack.node, *(stack.ops or ()))))


def _width(cell: str) -> int:
    if cell.isascii():
        return len(cell)
    # Importing it is not worth the time until a name needs it.
    from rich.cells import cell_len

    return cell_len(cell)


def table(titles: Sequence[str], rows: Sequence[Sequence[str]], numbers: int) -> list[str]:
    """The first `numbers` columns are set to the right. The titles come first, as a comment."""
    cells = [list(titles), *([clean(cell) for cell in row] for row in rows)]
    widths = [max(_width(row[column]) for row in cells) for column in range(len(titles))]

    def line(row: list[str]) -> Iterator[str]:
        for column, (cell, width) in enumerate(zip(row, widths, strict=True)):
            padding = " " * (width - _width(cell))
            yield padding + cell if column < numbers else cell + padding

    return [("  " if index else "# ") + "  ".join(line(row)).rstrip() for index, row in enumerate(cells)]


def more(hidden: int) -> list[str]:
    return [f"  and {hidden:,} more; see --limit"] if hidden > 0 else []
