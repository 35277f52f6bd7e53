"""Where in a library to put probes."""

from dataclasses import dataclass

from probes.layouts import Site
from symbolizer.cfi import UnwindTable
from symbolizer.elf import BadElf, ElfFile
from tracer.target.arch import host

# By mangled name: what each means, and how many of its arguments are read.
_ALLOCATOR = {
    "_ZN3c1025ProfiledCPUMemoryReporter3NewEPvm": (Site.CPU_ALLOCATE, 3),
    "_ZN3c1025ProfiledCPUMemoryReporter6DeleteEPv": (Site.CPU_FREE, 2),
    "_ZN3c1025ProfiledCPUMemoryReporter11OutOfMemoryEm": (Site.CPU_OUT_OF_MEMORY, 2),
    "_ZN3c1027reportMemoryUsageToProfilerEPvlmmNS_6DeviceE": (Site.DEVICE_REPORT, 5),
    "_ZN3c1027reportOutOfMemoryToProfilerElmmNS_6DeviceE": (Site.DEVICE_OUT_OF_MEMORY, 4),
}
_WITHOUT = {
    Site.CPU_OUT_OF_MEMORY: "the CPU's out-of-memory events",
    Site.DEVICE_REPORT: "GPU and shared memory",
    Site.DEVICE_OUT_OF_MEMORY: "the GPU's out-of-memory events",
}
_MAX_PUSHED = 4096


@dataclass(frozen=True, slots=True)
class Probe:
    offset: int  # In the file.
    site: Site
    pushed: int = 0
    op: str | None = None  # None for the dispatcher's boxed entry, which learns the name when it is hit.
    emulated: bool = True
    register: int = 0  # For a site that reads a result: where that is, with `pushed` as its distance.


def entry_probe(elf: ElfFile, address: int, site: Site, arguments: int, op: str | None = None) -> Probe | None:
    if elf.machine != host.ELF_MACHINE:
        raise BadElf("it is for another architecture")
    offset = elf.file_offset(address)
    entry = host.find_entry(elf.read(offset, min(host.ENTRY_BYTES, elf.size - offset)), address, arguments)
    if entry is None or entry.pushed > _MAX_PUSHED:
        return None
    return Probe(elf.file_offset(entry.address), site, entry.pushed, op, entry.emulated)


def allocator_probes(c10: ElfFile) -> tuple[list[Probe], list[str]]:
    """The probes, and what cannot be recorded for want of others."""
    found = [
        entry_probe(c10, symbol.address, *_ALLOCATOR[symbol.name])
        for symbol in c10.find_symbols("|".join(_ALLOCATOR).encode())
    ]
    probes = {probe.site: probe for probe in found if probe}
    if Site.CPU_ALLOCATE not in probes or Site.CPU_FREE not in probes:
        raise BadElf("it lacks c10::ProfiledCPUMemoryReporter")
    return list(probes.values()), [feature for site, feature in _WITHOUT.items() if site not in probes]


def catch_probes(runtime: ElfFile) -> list[Probe]:
    """Where the C++ runtime begins a handler, and so every op below that frame is over."""
    found = (entry_probe(runtime, s.address, Site.CATCH, 0) for s in runtime.find_symbols(b"__cxa_begin_catch"))
    return [probe for probe in found if probe][:1]


def loader_probes(loader: ElfFile) -> list[Probe]:
    """Where the dynamic loader tells debuggers of a change. That function is a bare `ret`, so its callers."""
    hooks, text = loader.find_symbols(b"_dl_debug_state"), loader.section(".text")
    if not hooks or text is None:
        return []
    table, probes = UnwindTable(loader, host.DWARF_REGISTERS), []
    for address in host.possible_calls(loader.read(text.offset, text.size), text.address, hooks[0].address):
        if function := table.function_at(address):
            instructions = host.decode(loader.read_at(*function), function[0])
            if any(each.address == address and each.emulated for each in instructions):
                probes.append(Probe(loader.file_offset(address), Site.LOADER))
    return probes
