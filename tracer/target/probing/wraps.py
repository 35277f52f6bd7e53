"""Finds probe sites for buffers that tensors wrap."""

from probes.layouts import Hook
from symbolizer.elf import BadElf, ElfFile, Symbol
from tracer.failures import survived
from tracer.target.arch import host
from tracer.target.arch.instruction import Flow, Instruction
from tracer.target.probing.callees import Callees
from tracer.target.probing.entries import Probe, entry_probe

NO_WRAP_SITES = "this build of PyTorch has no probe site for wrapped buffers"
_MAKE_TENSOR = "_ZN2at11TensorMaker11make_tensorEv"
_STORAGE_SIZE = "_ZNK2at11TensorMaker18computeStorageSizeEv"
_MAKE_POINTER = rb"_ZN3c1029InefficientStdFunctionContext11makeDataPtrE\w+"
_MAX_FUNCTION_BYTES = 1 << 16


def _decode(elf: ElfFile, function: Symbol) -> list[Instruction]:
    return host.decode(elf.read_at(function.address, min(function.size, _MAX_FUNCTION_BYTES)), function.address)


def _maker_probes(torch: ElfFile) -> list[Probe]:
    """Finds where make_tensor asks for the size of the storage, and where it has the answer."""
    found = {symbol.name: symbol for symbol in torch.find_symbols(f"{_MAKE_TENSOR}|{_STORAGE_SIZE}".encode())}
    if len(found) < 2:
        return []
    probes = [entry_probe(torch, found[_STORAGE_SIZE].address, Hook.WRAP_BEGIN, 1)]
    sizing = Callees(torch, _STORAGE_SIZE.encode())
    for call in filter(sizing.__contains__, _decode(torch, found[_MAKE_TENSOR])):
        after = call.address + call.size
        result = host.find_result(torch.read_at(after, 96), after)
        probes.append(
            result
            and Probe(torch.file_offset(result.address), Hook.WRAP_SIZE, result.distance, argument=result.register)
        )
    return list(filter(None, probes)) if len(probes) > 1 and all(probes) else []


def _deleter_probes(c10: ElfFile) -> list[Probe]:
    """Finds where a buffer is given its deleter, and where that runs. The one takes the other's address."""
    code = c10.section(".text")
    if code and (makers := c10.find_symbols(_MAKE_POINTER)):
        maker = makers[0]
        loaded = {each.target for each in _decode(c10, maker) if each.flow is Flow.NEXT and each.target}
        deleters = [address for address in loaded if 0 <= address - code.address < code.size]
        if len(deleters) == 1:
            probes = [
                entry_probe(c10, maker.address, Hook.WRAP_OWN, host.RESULT_ARGUMENTS + 3),
                entry_probe(c10, deleters[0], Hook.WRAP_END, 1),
            ]
            return list(filter(None, probes)) if all(probes) else []
    return []


def wrap_probes(torch: ElfFile, c10: ElfFile) -> dict[ElfFile, list[Probe]]:
    """Returns the probes in both files, or none if any is missing."""
    with survived("probe wrapped buffers", BadElf):
        found = {torch: _maker_probes(torch), c10: _deleter_probes(c10)}
        return found if all(found.values()) else {}
    return {}
