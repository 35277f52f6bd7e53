"""Finds what works on this host and in a target by trying it."""

import contextlib
import os
import platform
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from symbolizer import cache
from symbolizer.elf import BadElf
from tracer.capture.bpf import bcc_loader, btf, syscall
from tracer.capture.bpf.programs import Programs, require_root
from tracer.capture.sources.ops import FEW_SITES, NO_LIBTORCH
from tracer.capture.sources.registry import SOURCES, assembly_of
from tracer.failures import Failure
from tracer.target import arch
from tracer.target.image import C10, LIBTORCH, Inspector, cannot_probe
from tracer.target.probing.entries import allocator_probes
from tracer.target.probing.ops import OpSearch
from tracer.target.probing.wraps import NO_WRAP_SITES, wrap_probes
from tracer.target.process.interpreter import is_python
from tracer.target.process.live import LiveProcess

OK, WARNING, FAILED, SKIPPED = "ok", "warning", "failed", "skipped"


@dataclass(frozen=True)
class Check:
    name: str
    status: str
    detail: str
    fix: str | None = None


def _try(name: str, attempt: Callable[[], str | None], detail: str = "", needs: bool = True) -> Check:
    if not needs:
        return Check(name, SKIPPED, "it needs what failed above")
    try:
        return Check(name, OK, attempt() or detail)
    except Failure as failure:
        return Check(name, FAILED, failure.cause, failure.next_step)


def _load_everything() -> None:
    for link in Programs(assembly_of(SOURCES), ring_bytes=4096).link_lifecycle():
        os.close(link)


def _kernel_types() -> str:
    btf.kernel_offsets(bcc_loader.load().lib)
    return "the kernel describes every struct that the probes read"


def host_checks() -> Iterator[Check]:
    yield (machine := _try("architecture", arch.require_supported, platform.machine()))
    yield (root := _try("root", require_root, "running as root"))
    yield (bcc := _try("bcc", lambda: f"version {bcc_loader.load().__version__}"))
    yield (bpf := _try("BPF", syscall.require_bpf, f"Linux {platform.release()}", machine.status == root.status == OK))
    yield (types := _try("BTF", _kernel_types, needs=bcc.status == OK))
    yield (probes := _try("probes", _load_everything, "they compile and load", bpf.status == types.status == OK))
    if probes.status == OK and syscall.has_sound_multi_links():
        yield Check("links", OK, "uprobe_multi links cover all threads")
    elif probes.status == OK:
        yield Check("links", WARNING, FEW_SITES, "Linux 6.10 or later, or an updated 6.6, has every feature.")
    if not os.path.exists(f"/proc/self/task/{os.getpid()}/children"):
        fix = "Use a kernel with CONFIG_PROC_CHILDREN, or name each child with -p."
        yield Check("children", WARNING, "children from before the recording cannot be found", fix)
    if problem := cache.problem():
        fix = "Fix that, or name another folder in TENSORSNOOP_CACHE_DIR."
        yield Check("cache", WARNING, f"{cache.folder()} is not used: {problem}", fix)
    else:
        yield Check("cache", OK, cache.folder())


def target_checks(pid: int) -> Iterator[Check]:
    inspector = Inspector()
    try:
        require_root()
        process = LiveProcess.named_by_user(pid)
        yield Check("process", OK, process.command[:200])
        yield from _image_checks(process, inspector)
    except Failure as failure:
        yield Check("target", FAILED, failure.cause, failure.next_step)
    finally:
        inspector.close()


def _image_checks(process: LiveProcess, inspector: Inspector) -> Iterator[Check]:
    image = inspector.image(process)
    if image is None:
        if is_python(process):
            yield Check(
                "PyTorch", WARNING, "it has not imported torch", "`record` waits for that, and follows children."
            )
            return
        raise Failure(f"process {process.pid} is not a PyTorch process", "Find the PID with `pgrep -af python`.")
    c10, torch = image.libraries[C10].elf, image.libraries.get(LIBTORCH)
    try:
        probes, warnings = allocator_probes(c10)
    except BadElf as error:
        raise cannot_probe(c10.path, process.pid, error) from None
    yield Check("PyTorch", OK, f"{len(probes)} allocator sites in {c10.path}")
    if stepped := sum(not probe.emulated for probe in probes):
        yield Check("speed", WARNING, f"{stepped} sites must be single-stepped, which costs five times as much")
    if image.python:
        yield Check("Python", OK, f"{image.python.version} in {image.python.mapping.path}")
    elif image.warning:
        warnings.append(image.warning)
    else:
        yield Check("Python", WARNING, "the process has no Python, so there are no Python stacks")
    if torch:
        with contextlib.closing(OpSearch(torch.elf)) as search:
            while (sites := search.result()) is None:
                time.sleep(0.05)
        yield Check("ops", OK, f"{len({probe.op for probe in sites.probes} - {None}):,} ops in {torch.elf.path}")
        warnings += sites.warnings if wrap_probes(torch.elf, c10) else [NO_WRAP_SITES, *sites.warnings]
    else:
        warnings.append(NO_LIBTORCH)
    for warning in warnings:
        yield Check("build", WARNING, warning, "docs/limits.md lists the builds that have every feature.")
