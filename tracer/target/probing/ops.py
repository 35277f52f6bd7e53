"""Finds the entry, the exits and the name of every op in libtorch_cpu."""

import dataclasses
import hashlib
import json
import subprocess
import tempfile
from dataclasses import dataclass, field
from typing import Any

from probes.layouts import Hook, Passing
from symbolizer import cache
from symbolizer.elf import BadElf, ElfFile, Symbol
from symbolizer.worker import start_helper
from tracer.failures import survived
from tracer.target.arch import host
from tracer.target.arch.instruction import Flow
from tracer.target.probing.callees import Callees
from tracer.target.probing.entries import Probe, entry_probe
from tracer.target.probing.exits import find_exits
from tracer.target.probing.op_arguments import Plan, Planner
from tracer.target.probing.op_names import COLLECTIVE, MAX_OP_BYTES, OP_CALL, OpNamer

_SEARCH_VERSION = 4
# torch.ops.* and custom ops come this way. It is inline, so there are many local copies.
_CALL_BOXED = rb"_ZNK3c1010Dispatcher9callBoxedE\w*(?:\.(?:isra|constprop|lto_priv)\.\d+)*"
# The code that follows a call to one of these is no way on from it.
_NEVER_RETURN = (
    rb"__stack_chk_fail|__cxa_(?:re)?throw|_Unwind_Resume|abort|_ZSt9terminatev|_ZSt\d\d__throw_\w+"
    rb"|_ZN3c106detail(?:14torchCheckFail|23torchInternalAssertFail)\w+"
)
_MAX_FUNCTIONS = 10_000
_EVALUATE_NODE = rb"_ZN5torch8autograd6Engine17evaluate_functionE\w+"
_NODE_OUTPUT = rb"_ZN5torch8autograd11InputBuffer3addE\w+"
_EVERY_OP = rb"_ZN2at27getStepCallbacksUnlessEmptyE\w+"
_NODE_PLAN = Plan(0, ((Passing.NODE, 2, 0),))
# Probed like an op, so that what a node allocates and frees again is known to be temporary.
NODE = "[autograd node]"


@dataclass(frozen=True, slots=True)
class OpProbe(Probe):
    plan: Plan | None = None


@dataclass
class OpSites:
    probes: list[OpProbe] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    # A site that every op passes, and each op by the distance from there to where that call returns.
    mark: OpProbe | None = None
    marked: list[tuple[int, str]] = field(default_factory=list)


def _digest(elf: ElfFile, functions: list[list[int]]) -> str:
    digest = hashlib.blake2b()
    for address, size in functions:
        digest.update(b"%d" % elf.file_offset(address) + elf.read_at(address, size))
    return digest.hexdigest()


def _entry(elf: ElfFile, symbol: Symbol, name: str | None, plan: Plan | None) -> tuple[Probe | None, Plan | None]:
    """Where no cheap site has all the arguments intact, the op goes without shapes."""
    entry = entry_probe(elf, symbol.address, Hook.OP_ENTRY, host.ARGUMENT_REGISTERS if name else 3, name)
    if not name or (entry and (entry.emulated or host.STEPS_TO_KEEP_ARGUMENTS)):
        return entry, plan
    cheap = entry_probe(elf, symbol.address, Hook.OP_ENTRY, 0, name)
    return (cheap, None) if cheap and cheap.emulated else (entry, plan)


def search(elf: ElfFile) -> str:
    """Takes seconds. The answer is JSON, with a digest of the code that it is true of."""
    boxed = elf.find_symbols(_CALL_BOXED, ".symtab") or elf.find_symbols(_CALL_BOXED)
    nodes = elf.find_symbols(_EVALUATE_NODE)
    collectives = elf.find_symbols(COLLECTIVE.encode(), ".symtab")
    every = elf.find_symbols(OP_CALL.encode()) + boxed + nodes + collectives
    symbols = {s.address: s for s in every if 0 < s.size <= MAX_OP_BYTES}
    if len(symbols) > _MAX_FUNCTIONS:
        raise BadElf(f"it has more than {_MAX_FUNCTIONS} ops")
    namer, planner, sites, skipped, endless = OpNamer(elf), Planner(elf), OpSites(), 0, 0
    fatal, marking, common = Callees(elf, _NEVER_RETURN), Callees(elf, _EVERY_OP), elf.find_symbols(_EVERY_OP)
    mark = entry_probe(elf, common[0].address, Hook.OP_MARK, 0) if common else None
    for symbol in symbols.values():
        instructions = host.decode(elf.read_at(symbol.address, symbol.size), symbol.address)
        is_boxed, is_node = symbol in boxed, symbol in nodes
        name = None if is_boxed else NODE if is_node else namer.name(symbol, instructions)
        if mark and name and not is_node:
            for call in filter(marking.__contains__, instructions):
                sites.marked.append((elf.file_offset(call.address) + call.size - mark.offset, name))
        plan = _NODE_PLAN if is_node else None if symbol in collectives else planner.plan(symbol.name)
        entry, plan = _entry(elf, symbol, name, plan)
        if entry is None or not (name or is_boxed):
            skipped += 1
            continue
        traps = {each for each in instructions if each.flow is Flow.CALL and each in fatal}
        exits = find_exits([each._replace(flow=Flow.TRAP) if each in traps else each for each in instructions])
        if is_node and not exits:
            continue
        endless += not exits
        sites.probes.append(dataclasses.replace(OpProbe(*dataclasses.astuple(entry)), plan=plan))
        sites.probes += [OpProbe(elf.file_offset(address), Hook.OP_EXIT, 0, name, plan=plan) for address in exits]
    outputs = elf.find_symbols(_NODE_OUTPUT)[:1]
    for probe in filter(None, (entry_probe(elf, each.address, Hook.NODE_OUTPUT, 0, NODE) for each in outputs)):
        sites.probes.append(OpProbe(*dataclasses.astuple(probe)))
    if not boxed:
        sites.warnings.append("libtorch_cpu is stripped, so torch.ops.*, custom ops and collectives are not recorded")
    if skipped:
        sites.warnings.append(f"{skipped} ops of this build have no safe probe site and are not recorded")
    if endless:
        sites.warnings.append(f"{endless} ops of this build have no safe exit, so their end times are unknown")
    functions = [[symbol.address, symbol.size] for symbol in (*symbols.values(), *common, *outputs)]
    probes = [dataclasses.astuple(probe) for probe in sites.probes]
    mark_fields = mark and dataclasses.astuple(mark)
    return json.dumps([functions, _digest(elf, functions), probes, sites.warnings, mark_fields, sites.marked])


def _from_json(offset: int, hook: int, *rest: Any) -> OpProbe:
    *others, plan = rest
    return dataclasses.replace(
        OpProbe(offset, Hook(hook), *others), plan=plan and Plan(plan[0], tuple(map(tuple, plan[1])))
    )


def _trusted(elf: ElfFile, answer: bytes | None) -> OpSites | None:
    """A probe inside an instruction would corrupt the target, so a build ID alone is not believed."""
    with survived("use the saved search for ops", ValueError, TypeError, BadElf):
        functions, digest, probes, warnings, mark, marked = json.loads(answer or b"")
        if _digest(elf, functions) == digest:
            return OpSites(
                [_from_json(*fields) for fields in probes], warnings, mark and _from_json(*mark, None), marked
            )
    return None


class OpSearch:
    """Runs in a process of its own, so that the rings are drained meanwhile."""

    def __init__(self, elf: ElfFile) -> None:
        self._elf = elf
        self._cache_name = f"ops-{_SEARCH_VERSION}-{elf.build_id}-{elf.size}.json"
        self._sites = _trusted(elf, cache.load(self._cache_name))
        self._worker: subprocess.Popen[bytes] | None = None
        if self._sites is None:
            self._answer = tempfile.TemporaryFile()  # noqa: SIM115
            self._worker = start_helper(__name__, stdin=elf.file, stdout=self._answer)

    def result(self) -> OpSites | None:
        """Returns none until the search is over."""
        if self._sites is None and self._worker and self._worker.poll() is not None:
            with self._answer:
                self._answer.seek(0)
                answer = self._answer.read()
            if sites := _trusted(self._elf, answer):
                cache.save(self._cache_name, answer)
            reason = answer[:200].decode(errors="replace") or "the search failed"
            self._sites = sites or OpSites([], [f"no ops are recorded from {self._elf.path}: {reason}"])
        return self._sites

    def close(self) -> None:
        if self._worker and self._sites is None:
            self._worker.kill()
            self._worker.wait()
            self._answer.close()


def serve() -> None:
    try:
        # Opened anew, so that this process has a file position of its own.
        print(search(ElfFile.open("/proc/self/fd/0")))
    except BadElf as error:
        print(error, end="")
