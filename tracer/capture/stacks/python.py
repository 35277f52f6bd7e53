"""Tells the kernel how to walk one process's Python stacks, and reads its raw frames."""

import os
from typing import NamedTuple

import numpy as np

from probes import layouts
from symbolizer.cpython.code import Code, Markers, read_code
from symbolizer.memory import Unreadable, with_copies
from tracer.capture.stacks.catalog import Catalog
from tracer.failures import survived
from tracer.model.definitions import Frame, Origin
from tracer.target.process.interpreter import Interpreter
from tracer.target.process.live import LiveProcess
from tracer.target.process.source_files import SourceFiles, origin_of

_UNKNOWN = Frame(None, None, None, Origin.UNKNOWN)


class Run(NamedTuple):
    """Holds the frames that one call of the interpreter's loop runs, and an address in that call's native frame."""

    anchor: int
    frames: list[int]


def describe_walk(python: Interpreter, walk: np.void) -> None:
    """Fills a layouts.PYTHON."""
    layout, markers = python.layout, Markers(python.layout)
    frame = "_PyInterpreterFrame"
    fields = {
        "frame_previous": layout.first(f"{frame}.previous", "PyFrameObject.f_back"),
        "frame_code": layout.first(f"{frame}.f_executable", f"{frame}.f_code", "PyFrameObject.f_code"),
        "frame_position": layout.first(f"{frame}.instr_ptr", f"{frame}.prev_instr", "PyFrameObject.f_lasti"),
        "frame_marker": markers.offset,
    }
    fields |= {
        "frame_size": max(fields.values()) // 8 * 8 + 8,
        "frame_local": layout.first(f"{frame}.localsplus", "PyFrameObject.f_localsplus"),
        "threads_head": python.threads_head,
        "code_type": python.symbols["PyCode_Type"],
        "position_mask": (1 << (32 if layout.minor == 10 else layouts.POSITION_BITS)) - 1,
        "marker_mask": markers.mask,
        "thread_next": layout["PyThreadState.next"],
        "thread_id": layout["PyThreadState.thread_id"],
        "thread_frame": layout.first("PyThreadState.current_frame", "PyThreadState.frame", "PyThreadState.cframe"),
        "has_cframe": "_PyCFrame.current_frame" in layout,
        "thread_cframe": layout["PyThreadState.cframe"] if layout.minor <= 11 else 0,
        "cframe_previous": layout.get("_PyCFrame.previous", layout.get("CFrame.previous", 0)),
        "string_data": layout["sizeof(PyASCIIObject)"],
        "code_first_line": layout["PyCodeObject.co_firstlineno"],
        "cframe_frame": layout.get("_PyCFrame.current_frame", 0),
        **{f"code_{name}": layout[f"PyCodeObject.co_{name}"] for name in ("name", "filename", "linetable")},
    }
    for name, value in fields.items():
        walk[name] = value


class PythonStacks:
    def __init__(self, process: LiveProcess, python: Interpreter, c10_path: str, catalog: Catalog) -> None:
        self._process = process
        self._layout = python.layout
        self._markers = Markers(python.layout)
        self._catalog = catalog
        self._sources = SourceFiles(process)
        package = os.path.dirname(os.path.dirname(c10_path))
        self._torch_folder = package if os.path.basename(package) == "torch" else None
        self.is_data_worker = False
        # By address: the code that is there now, and the frame of each position seen in it.
        self.codes: dict[int, tuple[Code | None, dict[int, int]]] = {}

    def learn_code(self, data: bytes) -> None:
        record = np.frombuffer(data, layouts.CODE_RECORD, 1)[0]
        contents = {name: record[f"{name}_bytes"].tobytes() for name in ("object", "name", "filename")}
        contents["linetable"] = data[layouts.CODE_RECORD.itemsize :]
        copies = [(int(record[name]["address"]), copy[: record[name]["size"]]) for name, copy in contents.items()]
        address, code = copies[0][0], None
        # Only what was not resident, or too long, is missing from the copies.
        with survived("read a code object", Unreadable):
            code = read_code(with_copies(copies, self._process.read), self._layout, address)
        self.codes[address] = code, {}
        self.is_data_worker |= bool(code and code.name == "_worker_loop" and "/torch/utils/data/" in code.file)

    def runs(self, raw: list[tuple[int, int, int]]) -> list[Run]:
        """Up to 3.11 the kernel puts the anchor of run N in frame N. Later, a run's shim is its anchor."""
        runs: list[Run] = []
        frames: list[int] = []
        for address, marked, own_anchor in raw:
            marker, position = divmod(marked, 1 << layouts.POSITION_BITS)
            if not self._markers.is_shim(marker):
                frames += self._frames(address, marker, position)
            if self._markers.ends_run(marker):
                runs.append(Run(own_anchor if self._markers.is_shim(marker) else raw[len(runs)][2], frames))
                frames = []
        return [*runs, Run(0, frames)]

    def _frames(self, address: int, marker: int, position: int) -> list[int]:
        code, seen = self.codes.get(address, (None, {}))
        if code is None:
            return [self._catalog.frame(_UNKNOWN)]
        if self._markers.is_incomplete(marker, code, position):
            return []
        if position not in seen:
            seen[position] = self._catalog.frame(self._frame(code, code.line(position)))
        return [seen[position]]

    def _frame(self, code: Code, line: int | None) -> Frame:
        origin = origin_of(code.file, self._torch_folder)
        quoted = line and origin in (Origin.USER, Origin.PACKAGE, Origin.GENERATED)
        return Frame(code.name, code.file, line, origin, self._sources.line(code.file, line or 0) if quoted else None)
