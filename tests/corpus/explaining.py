"""Runs `explain` with no option on any program of the corpus, and checks its first finding."""

import json
import sys
import time

from harness import COMMAND, TESTS, Started

from corpus import catalog, examining, timing
from corpus.scoring import names_a_culprit


def labels():
    """Maps each program's name to whether it has a fault, or to None for a hang's twin that is only slow.

    A cache that is still filling has no right answer, and is left out.
    """
    leaks = {name: each.label == "leak" for name, each in catalog.programs().items() if each.label != "filling"}
    return leaks | {name: None if each.slowness else each.is_faulty for name, each in timing.programs().items()}


def explain(folder, name, seed):
    """Runs `explain` on a program, and saves its answer, its messages and the seconds that it took."""
    target = Started([sys.executable, "-m", "corpus", name, seed, "/dev/null"], cwd=TESTS)
    try:
        target.out.until("READY")
        began = time.monotonic()
        command = Started([*COMMAND, "explain", "--json", "-o", folder / f"{name}.trace", "-p", target.pid])
        try:
            answer = command.out.rest()
            assert command.wait() == 0, command.err.rest()
        finally:
            command.kill()
        facts = {"seconds": time.monotonic() - began, "messages": command.err.rest()}
    finally:
        target.kill()
    (folder / f"{name}.answer").write_text(json.dumps(json.loads(answer) | facts))


def fault_in(name, findings):
    """Tells what is wrong with a program's findings, if anything is."""
    if twin := timing.programs().get(name):
        if twin.slowness:
            causes = [each["cause"] for each in findings]
            return None if causes == [twin.slowness] else f"the causes are {causes}"
        return examining.fault_in(name, findings)
    program = catalog.programs()[name]
    if program.label == "healthy":
        return f"{findings[0]['cause']}: {findings[0]['summary']}" if findings else None
    if not findings:
        return "no finding"
    if findings[0]["cause"] != "leak":
        return f"{findings[0]['cause']} comes first"
    if findings[0]["line"] is None:
        return f"no line, held by {findings[0]['holder']}"
    is_right = names_a_culprit(findings[0], program.run.__module__, program.culprits)
    return None if is_right else f"the line is {findings[0]['file']}:{findings[0]['line']}"
