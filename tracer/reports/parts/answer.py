"""Puts the judge's answer in one line, with its evidence or with how long to record."""

import math

from tracer.analysis.attribution.sites import Sites
from tracer.analysis.leaks.answer import LONGER, Findings, HostDoubt, Work
from tracer.analysis.leaks.find import Leaks
from tracer.analysis.leaks.judge import LEAST_RISES, Answer, Trend
from tracer.analysis.leaks.leak import Leak, LeakKind
from tracer.model.devices import device_name
from tracer.reports.parts import text
from tracer.reports.parts.shared import site_text

PART_TITLES = {
    "tensors": "tensors",
    "shared": "shared memory",
    "heap_in_use": "other heap in use",
    "heap_free": "freed heap still resident",
    "workers_private": "workers' private pages",
    "untraced_shared": "pinned or other shared memory",
    "other": "the rest",
}
_HOST_DOUBTS = {
    HostDoubt.NOT_FOLLOWED: "its memory grows by more than its tensors do; --heap finds the line",
    HostDoubt.NO_LINE: "its memory grows by more than its lines explain",
    HostDoubt.FEW_SCANS: "its heap has not yet been read often enough",
}


def rounds_text(work: Work) -> str:
    count = text.counted(work.rounds, "step" if work.is_training else "round")
    return f"about {count}" + ("" if work.is_training else " of its loop")


def _longer(nanoseconds: float) -> str:
    """Writes a duration as `record -d` takes it."""
    seconds = nanoseconds / 1e9
    return f"{5 * max(1, math.ceil(seconds / 5))}s" if seconds <= 90 else f"{math.ceil(seconds / 60)}m"


def doubt(leak: Leak, min_growth: int) -> str:
    """Tells what a site did, and why that does not settle the question."""
    size, rate = text.size(leak.cost), text.size(leak.cost_per_second)
    times = "once" if leak.rises == 1 else f"at {leak.rises} times"
    return {
        Trend.GROWING: f"keeps {rate}/s, which has not yet come to the {text.size(min_growth)} of --min-growth",
        Trend.TOO_FEW: f"took {size} {times} and still has it",
        Trend.UNEVEN: f"rose by {size}, but not so steadily or so far beyond what was freed as to be sure",
        Trend.SLOWING: f"gains {rate}/s and is slowing, as a cache does while it fills",
        Trend.FILLING: f"gains {rate}/s in a library's cache, which stops growing once it is full",
        Trend.PAUSED: f"grew by {size} until shortly before the end",
    }[leak.trend]


def _leak(findings: Findings) -> str:
    leaks = findings.leaks
    if all(each.kind is LeakKind.FREED_LATE for each in leaks):
        return f"up to {text.size(sum(each.grown_bytes for each in leaks))} of garbage waits for the cyclic collector"
    leaks = [each for each in leaks if each.kind is not LeakKind.FREED_LATE]
    lines = "1 line keeps" if len(leaks) == 1 else f"{len(leaks)} lines keep"
    rounds = rounds_text(findings.work_during(leaks))
    if all(each.is_brief for each in leaks):
        size, time = text.size(sum(each.cost for each in leaks)), text.duration(max(each.growing_ns for each in leaks))
        return f"{lines} {size} from one burst of {time}, over {rounds}"
    return f"{lines} {text.size(sum(each.cost_per_second for each in leaks))}/s, over {rounds}"


def _no_leak(findings: Findings) -> str:
    work = findings.work
    if findings.sites:
        return f"the floor rose and then levelled off, over {rounds_text(work)}"
    if work.swing_bytes is None:
        return f"no line kept its tensors, over {rounds_text(work)}"
    settled = " after a warm-up" if findings.warm_up_bytes >= max(1, findings.min_growth) else ""
    flat = f"the floor is flat{settled} over {rounds_text(work)}, with ±{text.size(work.swing_bytes)} in flight"
    return flat + (f"; {text.counted(work.caches, 'line')} only replaced older blocks" if work.caches else "")


def findings_evidence(findings: Findings, sites: Sites) -> str:
    """Gives the reason for the answer on tensors."""
    if findings.answer is not Answer.UNDECIDED:
        return _leak(findings) if findings.leaks else _no_leak(findings)
    if findings.unseen_allocator:
        return f"GPU tensors come from {findings.unseen_allocator}, and are not seen"
    if findings.doubts:
        return f"{site_text(sites, findings.doubts[0].stack)} {doubt(findings.doubts[0], findings.min_growth)}"
    if findings.host_doubt:
        return _HOST_DOUBTS[findings.host_doubt]
    if not findings.work.allocations:
        return "no tensor was allocated"
    return f"the job did not go round its loop {LEAST_RISES} times"


def needed_seconds(found: Leaks) -> int | None:
    """Tells how long to record. A job that did no work needs work, and not time."""
    if found.answer is not Answer.UNDECIDED or found.findings.unseen_allocator:
        return None
    if found.findings.answer is Answer.NO_LEAK and found.verdict:
        return math.ceil(LONGER * (found.verdict.end_ns - found.verdict.start_ns) / 1e9)
    return math.ceil(found.findings.needed_ns / 1e9) if found.findings.work.allocations else None


def evidence(found: Leaks, sites: Sites) -> str:
    reason = _with_next_step(found, sites)
    return (
        f"{reason} (only {found.device} was recorded)" if found.device and found.answer is not Answer.LEAK else reason
    )


def reason_for(found: Leaks, sites: Sites) -> str:
    """Gives the reason for the answer, without the next step."""
    answer, verdict = found.answer, found.verdict
    parts = [part for part, own in found.host_answers.items() if own is answer]
    how = "steadily" if answer is Answer.LEAK else "which may be a cache or a leak"
    if answer is found.findings.answer:
        reason = findings_evidence(found.findings, sites)
    elif verdict and parts:
        part = max(parts, key=verdict.growth.__getitem__)
        reason = f"the {PART_TITLES[part].removeprefix('other ')} grew by {text.size(verdict.growth[part])}, {how}"
        if part == "heap_in_use" and verdict.growth[part] < verdict.growth["heap_free"] and answer is Answer.UNDECIDED:
            size = text.size(max(0, verdict.growth[part]) + verdict.growth["heap_free"])
            reason = f"the heap grew by {size} with its free parts, {how}"
    elif outside := [each for each in found.outside if each.answer is answer]:
        worst = max(outside, key=lambda each: each.bytes)
        reason = (
            f"memory outside PyTorch's allocator grew by {text.size(worst.bytes)} on {device_name(worst.device)}, {how}"
        )
    else:
        reason = f"{text.counted(found.leaked_objects, 'tensor object')} stayed behind"
    return reason


def _with_next_step(found: Leaks, sites: Sites) -> str:
    reason, seconds = reason_for(found, sites), needed_seconds(found)
    if found.answer is not Answer.UNDECIDED:
        return reason
    if found.findings.unseen_allocator:
        return f"{reason}; use the default allocator to find a leak there"
    if seconds:
        return f"{reason}; record for {_longer(1e9 * seconds)}"
    return "nothing matches the filters" if found.is_filtered else f"{reason}; record while the job is at work"


def headline(answer: Answer, reason: str) -> str:
    return f"{answer.replace('_', ' ').capitalize()}: {reason}."
