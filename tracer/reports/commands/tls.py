"""`tls` shows thread-local storage by library and by variable."""

import dataclasses
import os
from collections.abc import Iterator

from tracer.model.tls import Survey
from tracer.reports.parts import text
from tracer.reports.parts.shared import Json

_ADVICE = """\
"cannot allocate memory in static TLS block" and "dlopen: cannot load any more object with static TLS"
mean that a library which needs static TLS was loaded after start-up, when too little of glibc's reserve
for such libraries (about 1.6 KiB) was left. Any one of these fixes it:
  - load it at start-up, where there is no limit: LD_PRELOAD=/path/to/library
  - enlarge the reserve (glibc 2.32 or later): GLIBC_TUNABLES=glibc.rtld.optional_static_tls=BYTES
  - import it before the libraries that use the reserve up, or rebuild it with -ftls-model=global-dynamic
Tracing adds no TLS: tensorsnoop loads nothing into a process, so this list is the same while it records."""


class TlsReport:
    def __init__(self, survey: Survey, limit: int) -> None:
        self._survey = survey
        self._limit = limit
        self._libraries = sorted(survey.libraries, key=lambda library: (-library.bytes, library.path))
        self._bytes = sum(library.bytes for library in self._libraries)
        self._reserve = sum(each.bytes for each in self._libraries if each.static and not each.loaded_at_startup)

    def json(self) -> Json:
        return {
            "bytes": self._bytes,
            "static_reserve_bytes": self._reserve,
            "threads": self._survey.threads,
            "libraries": [dataclasses.asdict(library) | {"static": library.static} for library in self._libraries],
            "warnings": self._survey.warnings,
        }

    def lines(self) -> Iterator[str]:
        users = [library for library in self._libraries if library.bytes]
        threads = f"; {text.counted(self._survey.threads, 'thread')}" if self._survey.threads else ""
        files = text.counted(len(self._libraries), "file")
        yield f"# {text.size(self._bytes)} for each thread, in {len(users)} of {files}{threads}"
        yield from (f"# warning: {warning}" for warning in self._survey.warnings)
        when = {True: "at start-up", False: "later", None: "-"}
        rows = [
            [f"{each.bytes:,}", when[each.loaded_at_startup], text.short_path(each.path), each.static_because or "no"]
            for each in users
        ]
        yield from ("", *text.table(["Bytes", "Loaded", "Library", "Needs static TLS"], rows, 1))
        variables = [(variable, os.path.basename(each.path)) for each in users for variable in each.variables]
        variables.sort(key=lambda item: -item[0].bytes)
        rows = [[f"{variable.bytes:,}", library, variable.name] for variable, library in variables[: self._limit]]
        yield from ("", *text.table(["Bytes", "Library", "Variable"], rows, 1))
        yield from text.more(len(variables) - self._limit)
        late = "were loaded after start-up take" if self._survey.threads else "are loaded after start-up would take"
        yield from ("", f"Libraries that need static TLS and {late} {self._reserve:,} bytes of the reserve.")
        yield from _ADVICE.splitlines()
