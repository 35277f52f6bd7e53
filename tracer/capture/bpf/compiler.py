"""bcc compiles the probes once for each kernel and kind of recording. Later runs load the result without LLVM."""

import ctypes
import hashlib
import json
import mmap
import os
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from typing import Any

from probes.assembly import KERNEL_TREE, Assembly
from symbolizer import cache
from tracer.capture.bpf import bcc_loader, btf
from tracer.failures import Failure, survived
from tracer.target.arch import host

_MAP_FIELDS = ("map_type", "key_size", "value_size", "max_entries", "map_flags")


@dataclass
class Compiled:
    # By name: the number by which the instructions refer to it, then its _MAP_FIELDS.
    maps: dict[str, list[int]]
    programs: dict[str, str]  # Instructions, in hexadecimal.


def compiled_probes(assembly: Assembly) -> Compiled:
    settings = {"OUR_PID_NAMESPACE": os.stat("/proc/self/ns/pid").st_ino}
    inputs = hashlib.blake2b(digest_size=16)
    inputs.update(os.fsencode(assembly.text(host.BPF_PRELUDE, settings) + bcc_loader.find()))
    with survived("read the kernel's BTF", OSError), open("/sys/kernel/btf/vmlinux", "rb") as types:
        inputs.update(types.read())
    name = f"probes-{inputs.hexdigest()}.json"
    with survived("use the cached programs", ValueError, TypeError):
        return Compiled(**json.loads(cache.load(name) or b""))
    compiled = _compile_apart(settings, assembly)
    cache.save(name, json.dumps(asdict(compiled)).encode())
    return compiled


def _compile_apart(settings: dict[str, int], assembly: Assembly) -> Compiled:
    """Compiles in a child, which takes LLVM's 100 MB with it when it exits."""
    ours, theirs = os.pipe()
    if (child := os.fork()) == 0:
        try:
            with open(theirs, "w") as answer:
                try:
                    json.dump(asdict(_compile(settings, assembly)), answer)
                except Failure as failure:
                    json.dump(failure.args, answer)
        finally:
            os._exit(0)
    os.close(theirs)
    with open(ours) as answer:
        result = json.loads(answer.read() or '["bcc crashed", "Run `tensorsnoop doctor`."]')
    os.waitpid(child, 0)
    if isinstance(result, list):
        raise Failure(*result)
    return Compiled(**result)


def _compile(settings: dict[str, int], assembly: Assembly) -> Compiled:
    bcc = bcc_loader.load()
    text = assembly.text(host.BPF_PRELUDE, settings | btf.kernel_offsets(bcc.lib))
    os.environ["BCC_KERNEL_SOURCE"] = str(KERNEL_TREE)
    with bcc_loader.explained("compile the probes"):
        compiler = bcc.BPF(text=text.encode(), cflags=["-w", f"-DHOST_PAGE_SIZE={mmap.PAGESIZE}"])
    library, module = bcc.lib, compiler.module
    maps = {name.decode(): _describe(library.bpf_table_fd(module, name)) for name in _map_names(library, module)}
    programs = {}
    for index in range(library.bpf_num_functions(module)):
        name = library.bpf_function_name(module, index)
        start, size = library.bpf_function_start(module, name), library.bpf_function_size(module, name)
        programs[name.decode()] = ctypes.string_at(start, size).hex()
    return Compiled(maps, programs)


def _map_names(library: Any, module: int) -> Iterator[bytes]:
    name_of = library["bpf_table_name"]
    name_of.restype = ctypes.c_char_p
    for index in range(library["bpf_num_tables"](ctypes.c_void_p(module))):
        yield name_of(ctypes.c_void_p(module), ctypes.c_size_t(index))


def _describe(descriptor: int) -> list[int]:
    with open(f"/proc/self/fdinfo/{descriptor}") as info:
        fields = dict(line.split(":", 1) for line in info)
    return [descriptor, *(int(fields[name], 0) for name in _MAP_FIELDS)]
