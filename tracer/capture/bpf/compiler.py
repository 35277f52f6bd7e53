"""Compiles the probes with bcc. That needs root, as bcc creates the maps."""

import ctypes
import os
from collections.abc import Iterator
from typing import Any

import msgspec

from probes.assembly import KERNEL_TREE
from tracer.capture.bpf import bcc_loader, bytecode
from tracer.capture.bpf.syscall import MapShape
from tracer.failures import Failure

_MAP_FIELDS = ("map_type", "key_size", "value_size", "max_entries", "map_flags")


class Compiled(msgspec.Struct):
    """The instructions refer to each map by its place in `maps`."""

    maps: dict[str, MapShape]
    programs: dict[str, bytes]


def compile_text(text: str) -> Compiled:
    """Compiles in a child, which takes LLVM's 100 MB with it when it exits."""
    ours, theirs = os.pipe()
    if (child := os.fork()) == 0:
        try:
            with open(theirs, "wb") as pipe:
                try:
                    pipe.write(msgspec.msgpack.encode(_compile(text)))
                except Failure as failure:
                    pipe.write(msgspec.msgpack.encode(failure.args))
        finally:
            os._exit(0)
    os.close(theirs)
    with open(ours, "rb") as pipe:
        answer = pipe.read()
    os.waitpid(child, 0)
    if not answer:
        raise Failure("bcc crashed", "Run `tensorsnoop doctor`.")
    result = msgspec.msgpack.decode(answer, type=Compiled | tuple[str, str])
    if isinstance(result, tuple):
        raise Failure(*result)
    return result


def _compile(text: str) -> Compiled:
    bcc = bcc_loader.load()
    os.environ["BCC_KERNEL_SOURCE"] = str(KERNEL_TREE)
    with bcc_loader.explained("compile the probes"):
        compiler = bcc.BPF(text=text.encode(), cflags=["-w"])
    library, module = bcc.lib, compiler.module
    descriptors = {name.decode(): library.bpf_table_fd(module, name) for name in sorted(_map_names(library, module))}
    places = {descriptor: place for place, descriptor in enumerate(descriptors.values())}
    programs = {}
    for name in sorted(library.bpf_function_name(module, index) for index in range(library.bpf_num_functions(module))):
        start, size = library.bpf_function_start(module, name), library.bpf_function_size(module, name)
        programs[name.decode()] = bytecode.with_explicit_jumps(
            bytecode.with_maps(ctypes.string_at(start, size), places)
        )
    return Compiled({name: _shape(descriptor) for name, descriptor in descriptors.items()}, programs)


def _map_names(library: Any, module: int) -> Iterator[bytes]:
    name_of = library["bpf_table_name"]
    name_of.restype = ctypes.c_char_p
    for index in range(library["bpf_num_tables"](ctypes.c_void_p(module))):
        yield name_of(ctypes.c_void_p(module), ctypes.c_size_t(index))


def _shape(descriptor: int) -> MapShape:
    with open(f"/proc/self/fdinfo/{descriptor}") as info:
        fields = dict(line.split(":", 1) for line in info)
    return MapShape(*(int(fields[name], 0) for name in _MAP_FIELDS))
