"""Finds where an op has finished without a uretprobe, which would kill the target at its first exception."""

from collections.abc import Collection, Iterable

from tracer.target.arch.instruction import Flow, Instruction

_NO_FALL_THROUGH = (Flow.JUMP, Flow.INDIRECT_JUMP, Flow.RETURN, Flow.TRAP)


class _Graph:
    """Holds the control flow within one function. Jumps out of it lead to exception handling and are left out."""

    def __init__(self, instructions: list[Instruction]) -> None:
        index = {instruction.address: at for at, instruction in enumerate(instructions)}
        self.successors: list[list[int]] = []
        for at, instruction in enumerate(instructions):
            following = []
            if instruction.flow not in _NO_FALL_THROUGH and at + 1 < len(instructions):
                following.append(at + 1)
            if instruction.flow in (Flow.JUMP, Flow.BRANCH) and instruction.target in index:
                following.append(index[instruction.target])
            self.successors.append(following)
        if tables := [at for at, each in enumerate(instructions) if each.flow is Flow.INDIRECT_JUMP]:
            # A jump table may lead to any code that nothing else leads to.
            reached = {at for following in self.successors for at in following}
            for at in tables:
                self.successors[at] = [case for case in range(1, len(instructions)) if case not in reached]

    def reachable(self, starts: Iterable[int], stops: Collection[int] = ()) -> set[int]:
        seen = set(starts)
        work = list(seen)
        while work:
            at = work.pop()
            if at not in stops:
                for following in self.successors[at]:
                    if following not in seen:
                        seen.add(following)
                        work.append(following)
        return seen


def find_exits(instructions: list[Instruction]) -> list[int]:
    """Finds emulated instructions, one of which is passed on each way from the kernel call to a return.

    An op calls its kernel through a pointer, so no such call may follow an exit.
    """
    if not instructions:
        return []
    graph = _Graph(instructions)
    reachable = graph.reachable([0])
    returns = {at for at in reachable if instructions[at].flow is Flow.RETURN}
    kernel_calls = {at for at in reachable if instructions[at].flow is Flow.INDIRECT_CALL}
    predecessors: dict[int, list[int]] = {at: [] for at in reachable}
    for at in reachable:
        for following in graph.successors[at]:
            predecessors[following].append(at)

    def last_emulated(before: Iterable[int]) -> set[int]:
        found, seen, work = set(), set(before), list(before)
        while work:
            for at in predecessors[work.pop()]:
                if at not in seen:
                    seen.add(at)
                    if instructions[at].emulated:
                        found.add(at)
                    else:
                        work.append(at)
        return found

    last = last_emulated(returns)
    candidates = last | last_emulated(last)
    after = {at: graph.reachable(graph.successors[at]) for at in candidates}
    usable = {at for at in candidates if at not in after[at] and not after[at] & kernel_calls}

    def earliest(among: set[int]) -> set[int]:
        """Of two sites on one way only the earlier stays, so that each way passes exactly one."""
        return {at for at in among if not any(at in after[other] for other in among)}

    for sites in (*({at} for at in sorted(usable)), earliest(usable), earliest(usable & last)):
        if returns and not graph.reachable([0], sites) & returns:
            return sorted(instructions[at].address for at in sites)
    return []
