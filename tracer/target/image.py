"""The program that a process is running: its PyTorch libraries, its Python and their probe sites."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from probes.layouts import Site
from symbolizer.elf import BadElf, ElfFile, explain
from tracer.log import survived
from tracer.model.errors import Failure
from tracer.target.probing.entries import Probe, allocator_probes, catch_probes, entry_probe, loader_probes
from tracer.target.probing.ops import OpSearch
from tracer.target.probing.tensors import tensor_sites
from tracer.target.probing.wraps import deleter_probes, maker_probes
from tracer.target.process.interpreter import Interpreter, UnknownPython, find_interpreter
from tracer.target.process.live import LiveProcess, Mapping, load_bias

_AUTOGRAD_VTABLES = ("_ZTVN5torch8autograd12AutogradMetaE", "_ZTVN5torch8autograd14AccumulateGradE")


@dataclass
class ProbedFile:
    elf: ElfFile
    probes: Sequence[Probe]
    marked_ops: Sequence[tuple[int, str]] = ()


@dataclass
class TensorProbes:
    file: ProbedFile
    sizes_word: int
    leaf_vtable: int
    accumulator_vtable: int


@dataclass
class Image:
    """A forked child has the same one as its parent."""

    c10: ProbedFile
    c10_span: tuple[int, int]
    python: Interpreter | None = None
    code_free: ProbedFile | None = None
    has_libtorch: bool = False
    wrapping: list[ProbedFile] = field(default_factory=list)
    loader: ProbedFile | None = None
    loader_state: int = 0  # The address of _r_debug.
    warnings: list[str] = field(default_factory=list)


def lowest_mapping(mappings: list[Mapping], *prefixes: str) -> Mapping | None:
    return next((each for each in mappings if each.offset == 0 and each.name.startswith(prefixes)), None)


class Inspector:
    """Opens and searches each file once, however many processes map it."""

    def __init__(self) -> None:
        self._files: dict[tuple[str, int], ElfFile] = {}
        self._searches: dict[tuple[str, int], OpSearch] = {}

    def _open(self, process: LiveProcess, mapping: Mapping) -> ElfFile:
        if mapping.file not in self._files:
            self._files[mapping.file] = process.open_file(mapping)
        return self._files[mapping.file]

    def image(self, process: LiveProcess) -> Image | None:
        """None while the process has not loaded PyTorch."""
        mapping = lowest_mapping(process.mappings("/libc10.so"), "libc10.so")
        if mapping is None:
            return None
        try:
            c10 = self._open(process, mapping)
            probes, missing = allocator_probes(c10)
        except (FileNotFoundError, ProcessLookupError):
            # The loader was still splitting the mapping, or the process has gone.
            return None
        except (BadElf, OSError) as error:
            raise Failure(
                f"cannot probe {mapping.path} in process {process.pid}: {explain(error)}",
                "It takes PyTorch 2.1 or later, and root or the capabilities in docs/always-on.md.",
            ) from None
        end = load_bias(c10, mapping) + max(load.address + load.memory_size for load in c10.loads)
        image = Image(ProbedFile(c10, probes), (mapping.start, end))
        image.warnings += [f"this build of PyTorch has no probe site for {feature}" for feature in missing]
        try:
            self._add_python(process, image)
        except (UnknownPython, BadElf, OSError) as error:
            image.warnings.append(f"{error}, so allocations are recorded without Python stacks")
        with survived("probe the loader", BadElf, OSError):
            self._add_loader(process, image)
        with survived("probe wrapped buffers", BadElf, OSError):
            self._add_wrapping(process, image)
        return image

    def _add_wrapping(self, process: LiveProcess, image: Image) -> None:
        if mapping := lowest_mapping(process.mappings("/libtorch_cpu"), "libtorch_cpu.so"):
            image.has_libtorch = True
            torch = self._open(process, mapping)
            files = [ProbedFile(torch, maker_probes(torch)), ProbedFile(image.c10.elf, deleter_probes(image.c10.elf))]
            if all(file.probes for file in files):
                image.wrapping = files
            else:
                image.warnings.append("this build of PyTorch has no probe site for wrapped buffers")

    def _add_loader(self, process: LiveProcess, image: Image) -> None:
        if mapping := lowest_mapping(process.mappings("/ld-"), "ld-linux", "ld-2."):
            elf = self._open(process, mapping)
            if (state := elf.find_symbols(b"_r_debug")) and (probes := loader_probes(elf)):
                image.loader, image.loader_state = ProbedFile(elf, probes), load_bias(elf, mapping) + state[0].address

    def _add_python(self, process: LiveProcess, image: Image) -> None:
        python = find_interpreter(process, process.mappings("/"))
        if python is None:
            return
        elf = self._open(process, python.mapping)
        probe = entry_probe(elf, python.code_dealloc - python.bias, Site.CODE_FREE, 1)
        if probe is None:
            raise UnknownPython(f"this build of Python {python.version} has no safe probe site")
        image.python, image.code_free = python, ProbedFile(elf, [probe])

    def op_files(self, process: LiveProcess, one_site: bool = False) -> tuple[list[ProbedFile], list[str]] | None:
        """The op probes and their shortcomings; None until the search for them is over."""
        mappings = process.mappings("/lib")
        library = lowest_mapping(mappings, "libtorch_cpu.so")
        if library is None:
            return [], ["a process has no libtorch_cpu, so none of its ops are recorded"]
        try:
            elf = self._open(process, library)
            if library.file not in self._searches:
                self._searches[library.file] = OpSearch(elf)
        except FileNotFoundError:
            return None
        except (BadElf, OSError) as error:
            return [], [f"no ops are recorded from {library.path}: {error}"]
        sites = self._searches[library.file].result()
        if sites is None:
            return None
        if one_site:
            missing = (
                [] if sites.mark else ["this build of PyTorch has no single site for its ops, so none are recorded"]
            )
            return [ProbedFile(elf, [sites.mark] if sites.mark else [], sites.marked)], missing
        files = [ProbedFile(elf, sites.probes)]
        if runtime := lowest_mapping(mappings, "libstdc++", "libc++abi"):
            with survived("probe the C++ runtime", BadElf, OSError):
                elf = self._open(process, runtime)
                files.append(ProbedFile(elf, catch_probes(elf)))
        return files, sites.warnings

    def tensor_probes(self, process: LiveProcess, image: Image) -> TensorProbes:
        sites, vtables = tensor_sites(image.c10.elf), dict.fromkeys(_AUTOGRAD_VTABLES, 1)
        if mapping := lowest_mapping(process.mappings("/libtorch_cpu"), "libtorch_cpu.so"):
            torch = self._open(process, mapping)
            for symbol in torch.find_symbols("|".join(vtables).encode()):
                vtables[symbol.name] = load_bias(torch, mapping) + symbol.address + 16
        return TensorProbes(ProbedFile(image.c10.elf, sites.probes), sites.sizes_word, *vtables.values())

    def close(self) -> None:
        for search in self._searches.values():
            search.close()
        for elf in self._files.values():
            elf.close()
