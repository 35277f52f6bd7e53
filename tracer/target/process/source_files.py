"""Tells whose code a Python file is, and what a line of it says."""

import functools
import os
import re
import stat
import time

from tracer.failures import survived
from tracer.model.definitions import Origin
from tracer.target.process.live import LiveProcess
from tracer.target.process.wrappers import wrapper_lines

_MAX_FILE_BYTES = 4 << 20
_MAX_LINE = 200
# Parsing a file is slow, so it is done only for a line that could be a wrapper's: one that begins with a bare call.
_BARE_CALL = re.compile(r"(\w+ = |return )?\(?(await |yield (from )?)?(\w+|self\.\w+|super\(\)\.\w+)\(")
_WRAPS = re.compile(rb"wraps\(|def \w+\([^()*]{0,400}\*\*?\w")
_INSTALLED = re.compile(r".*/(?:site|dist)-packages/([^/]*)", re.DOTALL)
# Inductor names each file that it writes by a hash of its content.
_GENERATED = re.compile(r"<eval_with_key>|.*/[a-z0-9]{2}/c[a-z0-9]{51}\.py$", re.DOTALL)
_STDLIB = re.compile(r"<frozen |.*/lib(?:64)?/python3\.?\d+t?(?:/|\.zip)", re.DOTALL)


def origin_of(file: str, torch_folder: str | None) -> Origin:
    if _GENERATED.match(file):
        return Origin.GENERATED
    if torch_folder and file.startswith(f"{torch_folder}/"):
        return Origin.TORCH
    if installed := _INSTALLED.match(file):
        return Origin.TORCH if installed[1] in ("torch", "functorch") else Origin.PACKAGE
    return Origin.STDLIB if _STDLIB.match(file) else Origin.USER


class SourceFiles:
    """Reads a process's source files as that process sees them, even after it has exited."""

    def __init__(self, process: LiveProcess) -> None:
        self._process = process
        self._user = process.uid
        self._started = time.time() - time.clock_gettime(time.CLOCK_BOOTTIME) + process.start_seconds
        self._lines = functools.lru_cache(16)(self._read)
        self._wrapper_lines = functools.lru_cache(4096)(self._find_wrappers)

    def line(self, file: str, number: int) -> str | None:
        lines = self._lines(file)
        return lines[number - 1].decode(errors="replace").strip()[:_MAX_LINE] if 0 < number <= len(lines) else None

    def locate(self, file: str, number: int, text: str) -> int | None:
        """Returns the number of the line that has the text: the given one, or else the only such line."""
        lines, wanted = self._lines(file), text.encode(errors="replace")
        if not wanted:
            return None
        if 0 < number <= len(lines) and lines[number - 1].strip() == wanted:
            return number
        found = [at for at, line in enumerate(lines, 1) if line.strip() == wanted]
        return found[0] if len(found) == 1 else None

    def search(self, file: str, pattern: re.Pattern[bytes]) -> list[int]:
        """Returns the numbers of the lines that match."""
        return [number for number, line in enumerate(self._lines(file), 1) if pattern.match(line)]

    def is_wrapper(self, file: str, number: int) -> bool:
        """Tells whether a line only passes a decorator's arguments on to the function that it wraps."""
        return bool(_BARE_CALL.match(self.line(file, number) or "")) and number in self._wrapper_lines(file)

    def _find_wrappers(self, file: str) -> frozenset[int]:
        source = b"\n".join(self._lines(file))
        return wrapper_lines(source) if _WRAPS.search(source) else frozenset()

    def _read(self, file: str) -> list[bytes]:
        with survived("quote a source file", OSError, ValueError), self._process.find(file) as path:
            if self._may_quote(file, path):
                with open(path, "rb") as source:
                    return source.read(_MAX_FILE_BYTES).splitlines()
        return []

    def _may_quote(self, file: str, path: str) -> bool:
        """Allows only Python source that the target could read, and that is still what it loaded."""
        status = os.stat(path)
        readable = self._user in (0, status.st_uid) or bool(status.st_mode & stat.S_IROTH)
        is_source = stat.S_ISREG(status.st_mode) and os.readlink(path).endswith(".py")
        return readable and is_source and (status.st_mtime <= self._started + 1 or bool(_GENERATED.match(file)))


def is_own_file(file: str) -> bool:
    return origin_of(file, None) in (Origin.USER, Origin.GENERATED)
