"""Reads why Dynamo compiled functions again. It keeps each guard that failed in `utils.guard_failures`."""

import contextlib
import re

from symbolizer.cpython.code import read_code
from symbolizer.memory import Unreadable
from tracer.failures import survived
from tracer.model.definitions import Line, Recompiled
from tracer.target.objects.attributes import items_of, module_attributes, sequence_of
from tracer.target.objects.types import Types
from tracer.target.process.interpreter import Interpreter
from tracer.target.process.live import LiveProcess
from tracer.target.process.memory_copy import MemoryCopy
from tracer.target.process.pages import Pages
from tracer.target.process.source_files import SourceFiles, is_own_file
from tracer.target.pytorch.inductor import function_name

_MAX_FUNCTIONS, _FUNCTIONS_KEPT = 1000, 5
_MAX_FAILURES, _FAILURES_READ = 1 << 20, 1000
_MAX_TEXT = 1000
# Such as "0/3: self.calls == 3  # self.calls += 1  # train.py:25 in forward", for the fourth version of frame 0.
_VERSION = re.compile(r"\d+/(\d{1,9}): ")
_PLACE = re.compile(r"# (\S+):(\d{1,9}) in (\w+)")


def _guard_line(guard: str, function: Line, sources: SourceFiles) -> Line | None:
    for file, number, name in _PLACE.findall(guard):
        # Dynamo shortens a path by what it has in common with PyTorch's own.
        file = function.file if function.file.endswith(file) else file
        if is_own_file(file) and (source := sources.line(file, int(number))):
            return Line(name, file, int(number), source)
    return None


def _read_function(types: Types, address: int, failures: list[int], sources: SourceFiles) -> Recompiled:
    code = read_code(types.memory.read, types.layout, address)
    function = Line(function_name(code.name), code.file, code.first_line, sources.line(code.file, code.first_line))
    # Each call that fails adds the guards of every version so far.
    numbers = {each: _VERSION.match(types.string(each, 24) or "") for each in failures[-_FAILURES_READ:]}
    versions = {each: int(found[1]) for each, found in numbers.items() if found}
    newest = max(versions, key=lambda each: versions[each], default=failures[-1])
    guard = _VERSION.sub("", types.string(newest, _MAX_TEXT) or "", 1)
    condition = re.split(r"\s+#|\n", guard)[0].strip()[:200]
    count = versions[newest] + 2 if versions else None
    return Recompiled(function, count, condition, _guard_line(guard, function, sources))


def read_recompiles(process: LiveProcess, python: Interpreter) -> tuple[Recompiled, ...]:
    """Returns the functions whose guards failed most."""
    with survived("read Dynamo's failed guards", Unreadable), contextlib.closing(Pages(process)) as pages:
        types, sources = Types(MemoryCopy(pages), python), SourceFiles(process)
        (items,) = items_of(types, [module_attributes(types, "torch._dynamo.utils").get("guard_failures", 0)])
        failures = {
            code: sequence_of(types, guards, _MAX_FAILURES)
            for code, guards in items[:_MAX_FUNCTIONS]
            if types.field(code, "PyObject.ob_type") == python.symbols["PyCode_Type"]
        }
        worst = sorted(filter(failures.get, failures), key=lambda code: -len(failures[code]))[:_FUNCTIONS_KEPT]
        return tuple(_read_function(types, code, failures[code], sources) for code in worst)
    return ()
