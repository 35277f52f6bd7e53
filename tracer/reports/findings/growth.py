"""Turns what the judge of leaks has found into findings."""

from collections.abc import Iterator

from tracer.analysis.leaks.find import Leaks
from tracer.analysis.leaks.judge import Answer
from tracer.analysis.leaks.leak import Leak, LeakKind
from tracer.analysis.leaks.objects import Fate
from tracer.analysis.leaks.verdict import HEAP_PARTS, Verdict
from tracer.analysis.replay.view import View
from tracer.model.causes import cause_of
from tracer.model.census import Hold
from tracer.model.codes import HEAP_DOMAINS, Domain
from tracer.model.definitions import Container, Process
from tracer.model.devices import device_name
from tracer.reports.findings.finding import Cause, Finding, finding_in
from tracer.reports.parts import text
from tracer.reports.parts.answer import PART_TITLES, doubt, rounds_text
from tracer.reports.parts.containers import container_text
from tracer.reports.parts.gpus import library_text
from tracer.reports.parts.heap import heap_lines, holder_text, where_text
from tracer.reports.parts.holders import advice, describe
from tracer.reports.parts.processes import who_text
from tracer.reports.parts.shared import site_text
from tracer.reports.parts.verdict import PART_ADVICE, STILL_FILLING

_CALLERS_SHOWN = 2
_CURES = {
    LeakKind.FREED_LATE: "A reference cycle holds them until Python's collector runs. Break it, or use weakref.",
    LeakKind.GROWING_BUFFER: "Each block is replaced by a larger one. Trim it to a window, or allocate it once.",
}
_NATIVE_CURE = "Native code allocates under this line and does not free. Close or release what the call makes."
_LIBRARY_CURE = "Make the library's handles, plans or communicators once, outside the loop, or destroy them."
# A container is named as the holder of growth that has no line only if it has this much of it.
_LEAST_HELD = 0.25


def cure_for_holder(path: str) -> str:
    return f"Stop adding to {path.removesuffix('[*]')}, or bound it or empty it. {STILL_FILLING}"


def _process_of(view: View, pid: int | None) -> Process:
    """Gives the last process that had a PID, or else the first that did any work."""
    own = [each for each in view.processes.values() if each.pid == pid]
    return own[-1] if own else min(view.processes.values(), key=lambda each: each.first_allocation_ns is None)


def _root_holder(leak: Leak) -> str | None:
    holders = leak.holders()
    return holders[0].path.partition(" -> ")[0] if holders and holders[0].kind == Hold.PATH else None


def _grouped(leaks: list[Leak]) -> list[list[Leak]]:
    """Lines whose blocks have one holder have one cure, as do the kinds of memory that one line keeps."""
    groups: list[list[Leak]] = []
    for leak in leaks:
        holder = _root_holder(leak)
        alike = (own for own in groups if own[0].site == leak.site or (holder and holder == _root_holder(own[0])))
        if group := next(alike, None):
            group.append(leak)
        else:
            groups.append([leak])
    return groups


def _with_a_holder(group: list[Leak]) -> Leak:
    """Picks the first that has a holder. Windows may miss the holder of arrays, and yet find that of their objects."""
    return next((each for each in group if each.holdings), group[0])


def _cure(view: View, leak: Leak) -> str:
    holders = leak.holders()
    if leak.cause:
        return leak.cause.cure
    if leak.kind in _CURES:
        return _CURES[leak.kind]
    if leak.domain in (Domain.MALLOC, Domain.MMAP):
        return _NATIVE_CURE
    if holders and (tip := advice(holders[0])):
        return tip
    if holder := _root_holder(leak):
        return cure_for_holder(holder)
    search = ""
    if not view.definitions.recording.holders:
        pid = leak.pids[0] if _process_of(view, leak.pids[0]).end_ns is None else "PID"
        why = f"tensorsnoop why -p {pid}" + ("" if leak.is_of_tensors else " --heap -d 10")
        search = f" While the job runs, `{why}` names the holder."
    return f"Drop the reference that keeps what this line makes.{search} {STILL_FILLING}"


def _summary(group: list[Leak]) -> str:
    leak, count = group[0], len({each.site for each in group})
    lines = "one line keeps" if count == 1 else f"{count} lines keep"
    where = where_text(leak)
    what = f"of tensors {where}" if leak.domain is Domain.TENSOR else where
    what = "in several kinds of memory" if len({each.domain for each in group}) > 1 else what
    if leak.kind is LeakKind.FREED_LATE:
        return f"up to {text.size(sum(each.grown_bytes for each in group))} {what} waits for the cyclic collector"
    if leak.is_brief:
        return f"{lines} {text.size(sum(each.cost for each in group))} {what}, from one burst"
    about = "about " if leak.interval else ""
    return f"{lines} {about}{text.size(sum(each.cost_per_second for each in group))}/s {what}"


def _evidence(view: View, found: Leaks, group: list[Leak]) -> Iterator[str]:
    leak, sites = group[0], view.sites
    own = sites.caller(leak.stack)
    # The user's own caller is shown with the line already.
    room = _CALLERS_SHOWN - 1 if own else _CALLERS_SHOWN
    # A comprehension has the same line as the function around it.
    callers = {(each.file, each.line): each for each in sites.callers(leak.stack) if each != own}
    for caller in list(callers.values())[:room]:
        yield f"Called from {text.place(caller)}" + (f": {caller.source}" if caller.source else "")
    if others := [each for each in group if each.site != leak.site]:
        more = f", and {text.counted(len(others) - 1, 'more line')}" if others[1:] else ""
        yield f"The same holder has what is made at {site_text(sites, others[0].stack)}{more}."
    if not leak.is_of_tensors:
        yield from (f"{line[0].upper()}{line[1:]}." for line in heap_lines(view, leak))
    who = who_text(each for each in view.processes.values() if each.pid in leak.pids)
    amount = ("an estimated " if view.is_estimate or leak.interval else "") + text.size(sum(e.cost for e in group))
    yield f"It gained {amount} in {who}, over {rounds_text(found.findings.work_during(group))}."
    if leak.rival is not None:
        yield f"{site_text(sites, leak.rival)} makes like blocks, and may be the leak instead."
    leak = _with_a_holder(group)
    for holder in leak.holders()[:1]:
        # Windows see only some of the blocks, so the holder's own figures would be too low.
        words = holder.path if view.has_gaps else describe(holder)
        yield f"Held by {words if leak.is_of_tensors else holder_text(view, leak, holder.path)}"


def _of_lines(view: View, found: Leaks) -> Iterator[Finding]:
    for group in _grouped(found.findings.leaks):
        leak, held = group[0], _with_a_holder(group)
        yield finding_in(
            _process_of(view, leak.pids[0]),
            Cause.LEAK,
            _summary(group),
            _cure(view, leak if leak.cause else held),
            *_evidence(view, found, group),
            stack=leak.stack,
            holder=next((each.path for each in held.holders()), None),
            bytes_per_second=sum(each.cost_per_second for each in group),
        )


def _of_objects(view: View, found: Leaks) -> Iterator[Finding]:
    """The objects of a leaking line are part of its finding."""
    piles = [each for each in (found.objects.survivors if found.objects else ()) if each.fate is Fate.ACCUMULATING]
    if (piles := [each for each in piles if not each.by_torch]) and not found.findings.leaks:
        summary = f"{text.counted(sum(each.count for each in piles), 'tensor object')} piled up"
        cure = "Drop the reference that keeps them. Meta and fake tensors own no bytes, but their objects add up."
        yield finding_in(_process_of(view, min(piles[0].pids)), Cause.LEAK, summary, cure, stack=piles[0].stack)


def _of_libraries(view: View, found: Leaks) -> Iterator[Finding]:
    uses = {account.device: account.libraries for account in found.gpus.accounts()}
    for each in found.outside:
        if each.answer is Answer.LEAK and (libraries := uses[each.device]):
            use, device, process = libraries[0], device_name(each.device), _process_of(view, None)
            summary = f"memory outside PyTorch's allocator grew by {text.size(each.bytes)} on {device}"
            evidence = f"{text.size(use.bytes)} was taken from the driver by {library_text(view, use)}"
            yield finding_in(process, Cause.LEAK, summary, _LIBRARY_CURE, evidence, stack=use.stack)


def _grown_container(view: View, rate: float) -> Container | None:
    own = (each for each in view.definitions.containers if each.process in view.processes)
    top = max(own, key=lambda each: each.bytes_per_second, default=None)
    return top if top and top.bytes_per_second >= _LEAST_HELD * rate else None


def holder_of_growth(view: View, found: Leaks) -> Container | None:
    """Returns the container that has much of what the heap gained, where the heap is in doubt."""
    if not found.verdict or "heap_in_use" not in found.host_answers:
        return None
    span_ns = max(1, found.verdict.end_ns - found.verdict.start_ns)
    return _grown_container(view, 1e9 * found.verdict.growth["heap_in_use"] / span_ns)


def _of_part(view: View, found: Leaks, verdict: Verdict, part: str) -> Finding:
    size, span_ns = verdict.growth[part], verdict.end_ns - verdict.start_ns
    process, rate, cure = _process_of(view, None), 1e9 * size / max(1, span_ns), PART_ADVICE[part]
    summary = f"the {PART_TITLES[part].removeprefix('other ')} grows by {text.size(rate)}/s"
    evidence = [f"It rose steadily by {text.size(size)} in {text.duration(span_ns)}, and no tensor accounts for that."]
    container = _grown_container(view, rate) if part in HEAP_PARTS else None
    lead = next((each for each in found.findings.suspects if not each.is_of_tensors), None)
    if lead and part in HEAP_PARTS:
        evidence.append(f"A lead: {site_text(view.sites, lead.stack)} {doubt(lead, found.findings.min_growth)}.")
    if container:
        known, process = cause_of([container.path]), view.processes[container.process]
        evidence.append(f"Held by {container_text(container)}")
        cure = known.cure if known else cure_for_holder(container.path)
    if part == "heap_in_use":
        cure = cure if container else "It is Python objects, NumPy arrays or native blocks."
        longer = " for longer, or with a larger --heap-budget," if view.has_heap else ""
        cure += f" Use `record --heap`{longer} for the line."
    cause, holder = Cause.FRAGMENTATION if part == "heap_free" else Cause.LEAK, container.path if container else None
    return finding_in(process, cause, summary, cure, *evidence, holder=holder, bytes_per_second=rate)


def leaks_at_lines(view: View, found: Leaks) -> list[Finding]:
    return [*_of_lines(view, found), *_of_libraries(view, found), *_of_objects(view, found)]


def parts_without_lines(found: Leaks) -> list[str]:
    """Lists the parts of the host's memory that keep growing and that no line accounts for, largest first."""
    growth = found.verdict.growth if found.verdict else {}
    # A line that is in doubt is no finding, so it cannot stand for growth that is certain.
    listed = sum(each.cost for each in found.findings.leaks if each.domain in HEAP_DOMAINS)
    parts = [part for part, answer in found.host_answers.items() if answer is Answer.LEAK]
    # Kept blocks are what splits the free heap, so their lines come first and their cure is its cure.
    is_explained = {part: 2 * listed >= growth[part] for part in parts} | {"heap_free": bool(found.findings.leaks)}
    return sorted((part for part in parts if not is_explained[part]), key=lambda p: (p == "heap_free", -growth[p]))


def growth_without_lines(view: View, found: Leaks) -> list[Finding]:
    if not found.verdict:
        return []
    return [_of_part(view, found, found.verdict, part) for part in parts_without_lines(found)]
