"""Reads a live process through /proc. Nothing here writes to it, stops it or signals it."""

import contextlib
import os
import select
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

from symbolizer.elf import ElfFile
from symbolizer.memory import Unreadable
from tracer.failures import Failure, survived


@dataclass(frozen=True, slots=True)
class MemoryMapping:
    start: int
    end: int
    permissions: str
    offset: int
    file: tuple[str, int]  # Its device and inode.
    path: str

    @property
    def name(self) -> str:
        return os.path.basename(self.path)


def parse_mapping(line: str) -> MemoryMapping:
    span, permissions, offset, device, inode, *path = line.split(maxsplit=5)
    start, end = span.split("-")
    shown = path[0].removesuffix(" (deleted)") if path else ""
    return MemoryMapping(int(start, 16), int(end, 16), permissions, int(offset, 16), (device, int(inode)), shown)


class LiveProcess:
    """Holds /proc/PID open, so that a later process with the same PID is never mistaken for it."""

    def __init__(self, pid: int) -> None:
        self.pid = pid
        self._memory: int | None = None
        self._root: int | None = None
        self._working_folder = ""
        self.root_path = ""
        self.reading_ns = 0  # The time spent on scanning its memory.
        with contextlib.ExitStack() as undo:
            self._pidfd = os.pidfd_open(pid)
            undo.callback(os.close, self._pidfd)
            self._folder = os.open(f"/proc/{pid}", os.O_RDONLY | os.O_DIRECTORY)
            undo.pop_all()

    @classmethod
    def named_by_user(cls, pid: int) -> Self:
        try:
            process = cls(pid)
        except (OSError, OverflowError):
            with survived("tell whether a PID is a thread", OSError), open(f"/proc/{pid}/status") as status:
                owner = next(line.split()[1] for line in status if line.startswith("Tgid:"))
                if owner != str(pid):
                    raise Failure(f"{pid} is a thread of process {owner}", f"Use -p {owner}.") from None
            raise Failure(f"there is no process {pid}", "Find the PID with `pgrep -af python`.") from None
        if not process.alive:
            raise Failure(f"process {pid} has already exited", "Find the PID with `pgrep -af python`.")
        try:
            process.reopen_memory()
        except PermissionError:
            raise Failure(
                f"the kernel does not let this process read process {pid}",
                "Run as root, with CAP_SYS_PTRACE.",
            ) from None
        except OSError:
            raise Failure(f"{pid} is not a user process", "Find the PID with `pgrep -af python`.") from None
        return process

    def close(self) -> None:
        for descriptor in (self._pidfd, self._folder, self._memory, self._root):
            if descriptor is not None and descriptor >= 0:
                os.close(descriptor)
        # Later reads must fail, and not reach whatever is given these numbers next.
        self._pidfd = self._folder = self._memory = self._root = -1

    @property
    def alive(self) -> bool:
        poll = select.poll()
        poll.register(self._pidfd, select.POLLIN)
        return not poll.poll(0)

    @property
    def has_memory(self) -> bool:
        """An exiting process loses its memory some time before it stops being alive."""
        return self.text("statm").partition(" ")[0] not in ("", "0")

    def path(self, name: str) -> str:
        return f"/proc/self/fd/{self._folder}/{name}"

    def text(self, name: str) -> str:
        """Reads a file under /proc/PID, or returns nothing if the process has gone."""
        with survived(f"read {name} of process {self.pid}", OSError), open(self.path(name), "rb") as file:
            return os.fsdecode(file.read())
        return ""

    def status(self, key: str) -> list[str]:
        return next((line.split()[1:] for line in self.text("status").split("\n") if line.startswith(f"{key}:")), [])

    @property
    def command(self) -> str:
        return self.text("cmdline")[:4096].replace("\0", " ").strip() or self.text("comm").strip()

    def variable(self, *names: str) -> str | None:
        """Returns the first of these in the environment that it started with."""
        found = dict(entry.partition("=")[::2] for entry in self.text("environ").split("\0"))
        return next((found[name] for name in names if name in found), None)

    @property
    def start_seconds(self) -> float:
        """Tells when it started, in seconds after boot."""
        fields = self.text("stat").rpartition(")")[2].split()
        return int(fields[19]) / os.sysconf("SC_CLK_TCK") if fields else 0.0

    def mappings(self, containing: str = "") -> list[MemoryMapping]:
        return [parse_mapping(line) for line in self.text("maps").split("\n") if line and containing in line]

    def threads(self) -> list[int]:
        with survived("list threads", OSError):
            return list(map(int, os.listdir(self.path("task"))))
        return []

    def children(self) -> Iterator[int]:
        for thread in self.threads():
            yield from map(int, self.text(f"task/{thread}/children").split())

    def hold_root(self) -> None:
        """Lets `find` work even after the process has exited."""
        with survived("open a process's root folder", OSError):
            self._working_folder = os.readlink(self.path("cwd"))
            root = os.open(self.path("root"), os.O_PATH)
            if self._root is not None:
                os.close(self._root)
            self._root = root
            self.root_path = "" if os.path.samestat(os.fstat(root), os.stat("/")) else f"/proc/{self.pid}/root"

    @contextlib.contextmanager
    def find(self, name: str) -> Iterator[str]:
        """Yields a path to the file that the process knows by this name. It is not opened: it may be a device."""
        if self._root is None or "\0" in name:
            raise FileNotFoundError(name)
        handle = os.open(os.path.join(self._working_folder, name).lstrip("/"), os.O_PATH, dir_fd=self._root)
        try:
            yield f"/proc/self/fd/{handle}"
        finally:
            os.close(handle)

    def mapped_path(self, mapping: MemoryMapping) -> str:
        """Names the very file that is mapped, even if it is in a container or has been replaced since."""
        return self.path(f"map_files/{mapping.start:x}-{mapping.end:x}")

    def open_file(self, mapping: MemoryMapping) -> ElfFile:
        return ElfFile.open(self.mapped_path(mapping), mapping.path)

    def read_mapped_file(self, mapping: MemoryMapping, offset: int, size: int) -> bytes:
        path = self.mapped_path(mapping)
        if not os.path.isfile(path):
            return b""
        with open(path, "rb", buffering=0) as file:
            return os.pread(file.fileno(), size, mapping.offset + offset)

    def read_into(self, buffer: memoryview, address: int) -> int:
        """Reads as many bytes as there are, which is none if the memory or the process has gone."""
        with survived("scan memory", OSError):
            if self._memory is None:
                self.reopen_memory()
            began = time.thread_time_ns()
            size = os.preadv(self._memory or -1, [buffer], address)
            self.reading_ns += time.thread_time_ns() - began
            return size
        return 0

    def reopen_memory(self) -> None:
        """This is needed after an exec, as the descriptor stays with the old address space."""
        descriptor = os.open(self.path("mem"), os.O_RDONLY)
        if self._memory is not None:
            os.close(self._memory)
        self._memory = descriptor

    def read(self, address: int, size: int) -> bytes:
        """Reads through /proc/PID/mem, as process_vm_readv would un-share a forked process's pages."""
        try:
            if self._memory is None:
                self.reopen_memory()
            assert self._memory is not None
            data = os.pread(self._memory, size, address)
        except (OSError, OverflowError):
            data = b""
        if len(data) != size:
            raise Unreadable(f"cannot read {size} bytes at {address:#x}")
        return data


def load_bias(elf: ElfFile, lowest: MemoryMapping) -> int:
    """Returns what to add to the file's addresses, given the lowest of its mappings."""
    first = elf.loads[0] if elf.loads else None
    return lowest.start - lowest.offset - (first.address - first.offset if first else 0)
