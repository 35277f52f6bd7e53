"""Provides the compiled programs. They come with tensorsnoop, and fit any kernel once its values are patched in."""

import gzip
import hashlib
import mmap
import os
import zlib
from pathlib import Path
from types import ModuleType

import msgspec

from probes.assembly import COMPILED_FOLDER, KERNEL_TREE, Assembly
from symbolizer import cache
from tracer.capture.bpf import bcc_loader, btf
from tracer.capture.bpf.compiler import Compiled, compile_text
from tracer.failures import Failure, survived
from tracer.target.arch import host

_HOST_VALUES = (*btf.KERNEL_VALUES, "OUR_PID_NAMESPACE", "HOST_PAGE_SIZE")


class Shipped(msgspec.Struct):
    """Describes a file in probes/compiled, which is gzipped MessagePack."""

    source_digest: str
    compiled: Compiled


def host_values() -> list[int]:
    """Returns the values of the programs' placeholders on this host."""
    values = btf.kernel_values()
    values |= {"OUR_PID_NAMESPACE": os.stat("/proc/self/ns/pid").st_ino, "HOST_PAGE_SIZE": mmap.PAGESIZE}
    return [values[name] for name in _HOST_VALUES]


def source_of(assembly: Assembly, architecture: ModuleType = host) -> str:
    return assembly.text(architecture.BPF_PRELUDE, _HOST_VALUES)


def digest_of(source: str) -> str:
    headers = (path.read_text() for path in sorted(KERNEL_TREE.rglob("*.h")))
    return hashlib.sha256("".join([source, *headers]).encode()).hexdigest()


def shipped_path(architecture: ModuleType = host) -> Path:
    return COMPILED_FOLDER / f"{architecture.__name__.rpartition('.')[2]}.bpf"


def read_shipped(path: Path) -> Shipped:
    try:
        return msgspec.msgpack.decode(gzip.decompress(path.read_bytes()), type=Shipped)
    except (FileNotFoundError, gzip.BadGzipFile, EOFError, zlib.error, msgspec.DecodeError) as error:
        raise Failure(f"{path} is missing or damaged ({error})", "Install tensorsnoop again.") from None


def write_shipped(path: Path, source: str) -> None:
    shipped = Shipped(digest_of(source), compile_text(source))
    path.write_bytes(gzip.compress(msgspec.msgpack.encode(shipped), mtime=0))


def compiled_probes(assembly: Assembly) -> Compiled:
    """Compiles only if TENSORSNOOP_BCC asks for that, or if the source has been edited, as in development."""
    source = source_of(assembly)
    digest = digest_of(source)
    if not bcc_loader.is_asked_for() and (shipped := read_shipped(shipped_path())).source_digest == digest:
        return shipped.compiled
    name = f"probes-{hashlib.sha256(os.fsencode(digest + bcc_loader.find())).hexdigest()[:32]}.bpf"
    with survived("use the cached programs", msgspec.DecodeError):
        return msgspec.msgpack.decode(cache.load(name) or b"", type=Compiled)
    compiled = compile_text(source)
    cache.save(name, msgspec.msgpack.encode(compiled))
    return compiled
