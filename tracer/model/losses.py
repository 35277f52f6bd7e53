"""Every way in which a trace can be incomplete, with the words that reports use for it."""

from collections.abc import Mapping

LOSSES = {
    "allocations": "allocations were lost to a full buffer",
    "frees": "frees were lost to a full buffer; their blocks count as unknown, never as leaks",
    "ops": "ops were lost to a full buffer",
    "tensors": "events of tensor objects were lost to a full buffer; those then alive count as unknown",
    "samples": "samples were lost to a full buffer",
    "unplaced_frees": "lost frees could not be tied to a block, so all blocks then live count as unknown",
    "stacks": "events have no stack",
    "cut_stacks": "stacks are cut: too deep, or through code that has no unwind rules",
    "scanned_stacks": "samples fell in generated code, whose callers were found by scanning the stack",
    "op_names": "ops have no name",
    "deep_ops": "ops were nested too deeply to be recorded",
    "processes": "child processes ended before their probes were live",
}
_EVENTS = ("allocations", "frees", "ops", "tensors", "samples")


def lost_events(losses: Mapping[str, int]) -> int:
    return sum(losses.get(name, 0) for name in _EVENTS)
