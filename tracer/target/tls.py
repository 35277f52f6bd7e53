"""Surveys thread-local storage across the libraries of a process, or across some files."""

import contextlib
import os
from collections.abc import Iterable, Sequence

from symbolizer.elf import BadElf, ElfFile, explain
from symbolizer.tls import TlsSegment, read_tls
from symbolizer.worker import Worker
from tracer.failures import Failure
from tracer.model.tls import Survey, TlsLibrary, Variable
from tracer.target.arch import BY_ELF_MACHINE
from tracer.target.process.live import LiveProcess


def _read(elf: ElfFile) -> TlsSegment:
    architecture = BY_ELF_MACHINE.get(elf.machine)
    return read_tls(elf, architecture.STATIC_TLS_RELOCATIONS if architecture else ())


def _why_static(segment: TlsSegment, files: dict[str, TlsSegment]) -> str | None:
    if not segment.bytes:
        return None
    if segment.is_program:
        return "it is the program"
    if segment.reaches_own_statically or (segment.flagged_static and not segment.reaches_statically):
        return "it uses the initial-exec model"
    symbols = {variable.symbol for variable in segment.variables}
    user = next((path for path, other in files.items() if other.reaches_statically & symbols), None)
    return user and f"{os.path.basename(user)} uses its variables with the initial-exec model"


def _loaded_at_startup(files: dict[str, TlsSegment], preloaded: Iterable[str]) -> set[str]:
    by_name = {name: path for path, segment in files.items() for name in (os.path.basename(path), segment.soname)}
    work = [path for path, segment in files.items() if segment.is_program]
    work += [by_name[name] for name in map(os.path.basename, preloaded) if name in by_name]
    found = set()
    while work:
        if (path := work.pop()) not in found:
            found.add(path)
            work += [by_name[name] for name in files[path].needed if name in by_name]
    return found


def _libraries(files: dict[str, TlsSegment], at_startup: set[str] | None) -> list[TlsLibrary]:
    symbols = sorted({variable.symbol for segment in files.values() for variable in segment.variables})
    with contextlib.closing(Worker()) as worker:
        names = dict(zip(symbols, worker.readable(symbols), strict=True))
    return [
        TlsLibrary(
            path,
            segment.bytes,
            segment.initialized_bytes,
            segment.alignment,
            segment.flagged_static,
            _why_static(segment, files),
            segment.is_program or (None if at_startup is None else path in at_startup),
            [Variable(names[each.symbol], each.symbol, each.bytes, each.offset) for each in segment.variables],
        )
        for path, segment in files.items()
    ]


def survey_files(paths: Sequence[str]) -> Survey:
    files = {}
    for path in paths:
        try:
            with ElfFile.open(path) as elf:
                files[path] = _read(elf)
        except (OSError, BadElf) as error:
            raise Failure(f"cannot read {path}: {explain(error)}", "Name shared libraries or programs.") from None
    return Survey(_libraries(files, None), None, [])


def survey_process(process: LiveProcess) -> Survey:
    files, warnings = {}, []
    for mapping in {each.file: each for each in process.mappings("/") if "x" in each.permissions}.values():
        try:
            with process.open_file(mapping) as elf:
                files[mapping.path] = _read(elf)
        except (OSError, BadElf) as error:
            warnings.append(f"{mapping.path} is left out: {explain(error)}")
    at_startup = _loaded_at_startup(files, process.environment.get("LD_PRELOAD", "").replace(":", " ").split())
    return Survey(_libraries(files, at_startup), len(process.threads()), warnings)
