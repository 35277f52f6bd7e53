"""Lists every way in which a trace can be incomplete, with the words that reports use for it."""

from collections.abc import Mapping

LOSSES = {
    "allocations": "allocations were lost to a full buffer",
    "frees": "frees were lost to a full buffer; their blocks count as unknown, never as leaks",
    "segments": "changes to a GPU's segments were lost to a full buffer",
    "pinned_blocks": "pinned blocks are missing, as this build of PyTorch lays them out in an unknown way",
    "ops": "ops were lost to a full buffer",
    "tensors": "events of tensor objects were lost to a full buffer; those then alive count as unknown",
    "samples": "samples were lost to a full buffer",
    "waits": "samples or context switches were lost to a full buffer, so some time has the wrong state",
    "steps": "starts of backward passes were lost to a full buffer",
    "heap": "events of malloc or of mappings were lost to a full buffer",
    "mappings": "mappings were left out, to stay within --heap-budget",
    "unplaced_frees": "lost frees could not be tied to a block, so all blocks then live count as unknown",
    "stacks": "events have no stack, as new stacks came faster than they could be read; --no-native makes fewer",
    "cut_stacks": "stacks are cut: too deep, or through code that has no unwind rules",
    "scanned_stacks": "samples fell in generated code, whose callers were found by scanning the stack",
    "op_names": "ops have no name",
    "deep_ops": "ops were nested too deeply to be recorded",
    "processes": "child processes ended before their probes were live",
}
# Any other loss is one of events, also where a source names it and it is not listed above.
_NOT_EVENTS = (
    "pinned_blocks",
    "mappings",
    "unplaced_frees",
    "stacks",
    "cut_stacks",
    "scanned_stacks",
    "op_names",
    "deep_ops",
    "processes",
)


def lost_events(losses: Mapping[str, int]) -> int:
    return sum(count for name, count in losses.items() if name not in _NOT_EVENTS)


def describe_losses(losses: Mapping[str, int]) -> list[str]:
    return [f"{count:,} {LOSSES.get(name, f'losses of kind {name}')}" for name, count in losses.items()]
