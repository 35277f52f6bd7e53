"""Finds where in a library to put probes."""

from dataclasses import dataclass

from probes.layouts import Hook
from symbolizer.cfi import UnwindTable
from symbolizer.elf import BadElf, ElfFile
from tracer.target.arch import host

# By mangled name: what each means, and how many of its arguments are read.
_ALLOCATOR = {
    "_ZN3c1025ProfiledCPUMemoryReporter3NewEPvm": (Hook.CPU_ALLOCATE, 3),
    "_ZN3c1025ProfiledCPUMemoryReporter6DeleteEPv": (Hook.CPU_FREE, 2),
    "_ZN3c1025ProfiledCPUMemoryReporter11OutOfMemoryEm": (Hook.CPU_OUT_OF_MEMORY, 2),
    "_ZN3c1027reportMemoryUsageToProfilerEPvlmmNS_6DeviceE": (Hook.DEVICE_REPORT, 5),
    "_ZN3c1027reportOutOfMemoryToProfilerElmmNS_6DeviceE": (Hook.DEVICE_OUT_OF_MEMORY, 4),
}
_WITHOUT = {
    Hook.CPU_OUT_OF_MEMORY: "the CPU's out-of-memory events",
    Hook.DEVICE_REPORT: "GPU and shared memory",
    Hook.DEVICE_OUT_OF_MEMORY: "the GPU's out-of-memory events",
}
_MAX_PUSHED = 4096


@dataclass(frozen=True, slots=True)
class Probe:
    offset: int  # In the file.
    hook: int  # What the program is to make of a hit: a Hook, or a source's own code.
    pushed: int = 0
    op: str | None = None  # None for the dispatcher's boxed entry, which learns the name when it is hit.
    emulated: bool = True
    argument: int = 0  # For the program. Where it reads a result, this is the register, and `pushed` the distance.


def entry_probe(
    elf: ElfFile, address: int, hook: int, arguments: int, op: str | None = None, result_address: bool = False
) -> Probe | None:
    if elf.machine != host.ELF_MACHINE:
        raise BadElf("it is for another architecture")
    offset = elf.file_offset(address)
    code = elf.read(offset, min(host.ENTRY_BYTES, elf.size - offset))
    entry = host.find_entry(code, address, arguments, result_address)
    if entry is None or entry.pushed > _MAX_PUSHED:
        return None
    return Probe(elf.file_offset(entry.address), hook, entry.pushed, op, entry.emulated)


def first_probe(elf: ElfFile, pattern: bytes, hook: int) -> list[Probe]:
    """Returns a probe that reads no argument, for the first matching function that can take one, or nothing."""
    found = (entry_probe(elf, symbol.address, hook, 0) for symbol in elf.find_symbols(pattern))
    return [probe for probe in found if probe][:1]


def allocator_probes(c10: ElfFile) -> tuple[list[Probe], list[str]]:
    """Returns the probes, and a warning for each that is missing."""
    symbols = c10.find_symbols("|".join(_ALLOCATOR).encode())
    found = [entry_probe(c10, symbol.address, *_ALLOCATOR[symbol.name]) for symbol in symbols]
    probes = {probe.hook: probe for probe in found if probe}
    if Hook.CPU_ALLOCATE not in probes or Hook.CPU_FREE not in probes:
        raise BadElf("it lacks c10::ProfiledCPUMemoryReporter")
    missing = [feature for hook, feature in _WITHOUT.items() if hook not in probes]
    return list(probes.values()), [f"this build of PyTorch has no probe site for {feature}" for feature in missing]


def catch_probes(runtime: ElfFile) -> list[Probe]:
    """Finds where the C++ runtime begins a handler, and so every op below that frame is over."""
    return first_probe(runtime, b"__cxa_begin_catch", Hook.CATCH)


def loader_probes(loader: ElfFile) -> list[Probe]:
    """Finds the callers of the function by which the loader tells debuggers of a change, as it is a bare `ret`."""
    hooks, text = loader.find_symbols(b"_dl_debug_state"), loader.section(".text")
    if not hooks or text is None:
        return []
    table, probes = UnwindTable(loader, host.DWARF_REGISTERS), []
    for address in host.possible_calls(loader.read(text.offset, text.size), text.address, hooks[0].address):
        if function := table.function_at(address):
            instructions = host.decode(loader.read_at(*function), function[0])
            if any(each.address == address and each.emulated for each in instructions):
                probes.append(Probe(loader.file_offset(address), Hook.LOADER))
    return probes
