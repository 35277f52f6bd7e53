"""Finds the program's own frames for a line of the code that Inductor generated."""

import bisect
import contextlib
import os
import re

from symbolizer.cpython.code import Code
from symbolizer.memory import Unreadable
from tracer.failures import survived
from tracer.model.definitions import Frame, Origin
from tracer.target.objects.types import Types
from tracer.target.process.interpreter import Interpreter
from tracer.target.process.live import LiveProcess
from tracer.target.process.memory_copy import MemoryCopy
from tracer.target.process.pages import Pages
from tracer.target.process.source_files import SourceFiles, origin_of
from tracer.target.pytorch.inductor import LineMaps, Recorded, read_line_maps

# Only these lines lie within the code of their op. A fused C++ kernel is called after the next op has begun, and
# the graph's outputs are returned after the last.
_OF_AN_OP = re.compile(r"buf\d+ = |extern_kernels\.|torch\.ops\.|aten\.")


class CompiledLines:
    """Inductor's cache ignores where a graph's code is, so a recorded frame counts only if the source bears it out."""

    def __init__(
        self, process: LiveProcess, python: Interpreter, sources: SourceFiles, torch_folder: str | None
    ) -> None:
        self._process, self._python = process, python
        self._sources, self._torch_folder = sources, torch_folder
        self._maps = LineMaps()

    def frames(self, code: Code, generated: Frame) -> list[Frame]:
        """Returns the frames of the op that a generated line belongs to, innermost first, or none."""
        if not generated.line or not _OF_AN_OP.match(generated.source or ""):
            return []
        if code.file not in self._maps.ops:
            self._read()
        ops = self._maps.ops.setdefault(code.file, [])
        at = bisect.bisect_right(ops, generated.line, key=lambda op: op[0]) - 1
        if at < 0 or ops[at][0] < code.first_line:
            return []
        own = [each for each in ops[at][1] if self._origin(each.file) in (Origin.USER, Origin.PACKAGE)]
        frames = [frame for each in reversed(own) if (frame := self._as_it_is_now(each))]
        return frames if len(frames) == len(own) else []

    def _origin(self, file: str) -> Origin:
        return origin_of(file, self._torch_folder)

    def _read(self) -> None:
        failures = OSError, Unreadable, KeyError
        with survived("read Inductor's line maps", *failures), contextlib.closing(Pages(self._process)) as pages:
            found = read_line_maps(Types(MemoryCopy(pages), self._python), self._maps.ops)
            self._maps.ops |= found.ops
            self._maps.imported |= found.imported

    def _as_it_is_now(self, recorded: Recorded) -> Frame | None:
        imported = self._maps.imported.get(os.path.basename(recorded.file), set())
        # The program may have moved to another folder since, or the line within its file.
        files = {recorded.file} & imported or imported
        if len(files) != 1:
            return None
        (file,) = files
        if not (line := self._sources.locate(file, recorded.line, recorded.source)):
            return None
        source, is_wrapper = self._sources.line(file, line), self._sources.is_wrapper(file, line)
        return Frame(recorded.name, file, line, self._origin(file), source, is_inlined=True, passes_through=is_wrapper)
