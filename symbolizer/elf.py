"""Reads untrusted ELF files within bounds."""

import os
import re
import struct
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, BinaryIO, Self

import numpy as np
from elftools.common.exceptions import ELFError
from elftools.construct import ConstructError
from elftools.elf.structs import ELFStructs
from numpy.typing import NDArray

MAX_HEADERS = 4096
MAX_READ = 256 << 20
MAX_NAME = 4096
SYMBOL = np.dtype(
    [("name", "<u4"), ("info", "u1"), ("other", "u1"), ("section", "<u2"), ("value", "<u8"), ("size", "<u8")]
)
RELOCATION = np.dtype([("offset", "<u8"), ("kind", "<u4"), ("symbol", "<u4"), ("addend", "<i8")])
_NT_GNU_BUILD_ID = 3


class BadElf(Exception):
    """The file is not a whole, well-formed, 64-bit little-endian ELF file."""


def explain(error: Exception) -> str:
    """Tells why a file could not be read, without its name."""
    return getattr(error, "strerror", None) or str(error)[:200] or type(error).__name__


@dataclass(frozen=True)
class Segment:
    kind: str
    address: int
    offset: int
    file_size: int
    memory_size: int
    align: int
    executable: bool


@dataclass(frozen=True)
class Section:
    name: str
    kind: str
    flags: int
    address: int
    offset: int
    size: int
    link: int


@dataclass(frozen=True)
class Symbol:
    name: str
    address: int
    size: int


class ElfFile:
    """Reads the file and never maps it: a file cut short under a mapping would kill the reader."""

    def __init__(self, file: BinaryIO, path: str) -> None:
        self.file = file
        self.path = path
        self.structs = ELFStructs(little_endian=True, elfclass=64)
        try:
            self.size = file.seek(0, os.SEEK_END)
            if self.read(0, 6) != b"\x7fELF\x02\x01":
                raise BadElf("it is not a 64-bit little-endian ELF file")
            self.structs.create_basic_structs()
            self._header = self._parse(self.structs.Elf_Ehdr, 0)
            self.machine = str(self._header.e_machine)
            self.structs.create_advanced_structs(self._header.e_type, self.machine, "ELFOSABI_SYSV")
            self.segments = [
                Segment(str(p.p_type), p.p_vaddr, p.p_offset, p.p_filesz, p.p_memsz, p.p_align, bool(p.p_flags & 1))
                for p in self._headers(self.structs.Elf_Phdr, self._header.e_phoff, self._header.e_phnum)
            ]
            self.loads = [segment for segment in self.segments if segment.kind == "PT_LOAD"]
        except BaseException:
            file.close()
            raise

    @classmethod
    def open(cls, path: str, shown_as: str | None = None) -> Self:
        # Without O_NONBLOCK, a FIFO in the file's place would hang the reader.
        descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY)
        if not os.path.isfile(descriptor):
            os.close(descriptor)
            raise BadElf("it is not a regular file")
        return cls(os.fdopen(descriptor, "rb", buffering=0), shown_as or path)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self.file.close()

    def read(self, offset: int, size: int) -> bytes:
        if size > MAX_READ:
            raise BadElf(f"one of its tables is larger than {MAX_READ >> 20} MiB")
        if offset < 0 or size < 0 or offset + size > self.size:
            raise BadElf("it is truncated")
        self.file.seek(offset)
        data = self.file.read(size)
        if len(data) != size:
            raise BadElf("it is truncated")
        return data

    def segment_at(self, address: int) -> Segment | None:
        return next((load for load in self.loads if 0 <= address - load.address < load.file_size), None)

    def file_offset(self, address: int) -> int:
        if (load := self.segment_at(address)) is None:
            raise BadElf(f"address {address:#x} is in none of its segments")
        return address - load.address + load.offset

    def read_at(self, address: int, size: int) -> bytes:
        return self.read(self.file_offset(address), size)

    def string(self, offset: int, limit: int = MAX_NAME) -> str:
        data = self.read(offset, max(0, min(limit, self.size - offset)))
        return data.partition(b"\0")[0].decode(errors="replace")

    @cached_property
    def sections(self) -> list[Section]:
        headers = self._headers(self.structs.Elf_Shdr, self._header.e_shoff, self._header.e_shnum)
        if not headers:
            return []
        if self._header.e_shstrndx >= len(headers):
            raise BadElf("its table of section names is missing")
        names = headers[self._header.e_shstrndx].sh_offset
        return [
            Section(
                self.string(names + s.sh_name, 64),
                str(s.sh_type),
                s.sh_flags,
                s.sh_addr,
                s.sh_offset,
                s.sh_size,
                s.sh_link,
            )
            for s in headers
        ]

    def section(self, name: str) -> Section | None:
        return next((s for s in self.sections if s.name == name and s.kind != "SHT_NOBITS"), None)

    def table(self, section: Section, row: np.dtype[np.void]) -> NDArray[np.void]:
        return np.frombuffer(self.read(section.offset, section.size - section.size % row.itemsize), row)

    def symbol_table(self, name: str) -> "SymbolTable | None":
        section = self.section(name)
        if section is None:
            return None
        if section.link >= len(self.sections):
            raise BadElf(f"its {name} has no string table")
        return SymbolTable(self, section, self.sections[section.link])

    def find_symbols(self, pattern: bytes, table: str = ".dynsym") -> list[Symbol]:
        """Finds the defined symbols whose whole name matches."""
        symbols = self.symbol_table(table)
        return list(symbols.matching(pattern)) if symbols else []

    @cached_property
    def build_id(self) -> str | None:
        for segment in self.segments:
            if segment.kind != "PT_NOTE":
                continue
            notes = self.read(segment.offset, min(segment.file_size, 4096))
            at = 0
            while at + 12 <= len(notes):
                name_size, size, kind = struct.unpack_from("<III", notes, at)
                value = at + 12 + (name_size + 3) // 4 * 4
                if kind == _NT_GNU_BUILD_ID and notes[at + 12 : value] == b"GNU\0" and 0 < size <= 64:
                    return notes[value : value + size].hex()
                at = value + (size + 3) // 4 * 4
        return None

    def _parse(self, layout: Any, offset: int) -> Any:
        try:
            return layout.parse(self.read(offset, layout.sizeof()))
        except (ELFError, ConstructError) as error:
            raise BadElf(f"a header is malformed: {error}") from None

    def _headers(self, layout: Any, offset: int, count: int) -> list[Any]:
        if count > MAX_HEADERS:
            raise BadElf(f"it has more than {MAX_HEADERS} headers")
        return [self._parse(layout, offset + index * layout.sizeof()) for index in range(count)]


@dataclass(frozen=True)
class Strings:
    elf: ElfFile
    section: Section

    def at(self, offset: int) -> str:
        return self.elf.string(self.section.offset + offset)


class SymbolTable:
    """Views the symbols through NumPy, as libtorch_cpu has half a million."""

    _WINDOW = 4 << 20

    def __init__(self, elf: ElfFile, symbols: Section, names: Section) -> None:
        self.strings = Strings(elf, names)
        self.all: NDArray[np.void] = elf.table(symbols, SYMBOL)
        self.defined = self.all.take(np.flatnonzero((self.all["section"] != 0) & (self.all["name"] < names.size)))

    def names_matching(self, pattern: bytes) -> dict[int, str]:
        """Returns the names by their offsets among the strings."""
        expression = re.compile(b"(?:" + pattern + b")\0")
        elf, names = self.strings.elf, self.strings.section
        found: dict[int, str] = {}
        for start in range(0, names.size, self._WINDOW):
            size = min(self._WINDOW + MAX_NAME, names.size - start)
            for match in expression.finditer(elf.read(names.offset + start, size)):
                found[start + match.start()] = match[0][:-1].decode(errors="replace")
        return found

    def matching(self, pattern: bytes) -> Iterator[Symbol]:
        found = self.names_matching(pattern)
        for row in self.defined[np.isin(self.defined["name"], list(found))]:
            yield Symbol(found[int(row["name"])], int(row["value"]), int(row["size"]))
