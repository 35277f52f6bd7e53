"""Runs `record --wall` or `stacks` on a program that is slow or stuck, and checks the findings."""

import json
import sys

from harness import TESTS, Recording, Started, output_of

from corpus.timing import programs

SECONDS = 5


def examine(folder, name, seed):
    """Runs a program, saves what the real command makes of it, and returns that file."""
    target = Started([sys.executable, "-m", "corpus", name, seed, "/dev/null"], cwd=TESTS)
    try:
        target.out.until("READY")
        if programs()[name].cause == "hang":
            (path := folder / f"{name}.stacks").write_text(output_of("stacks", "--json", "-p", target.pid))
        else:
            (path := folder / f"{name}.data").unlink(missing_ok=True)
            Recording(path, ["-p", target.pid, "--wall", "-d", SECONDS]).finish()
        assert target.popen.poll() is None, target.err.rest()
    finally:
        target.kill()
    return path


def findings_in(path):
    return json.loads(output_of("stacks" if path.suffix == ".stacks" else "report", "--json", "-i", path))["findings"]


def fault_in(name, findings):
    """Tells what is wrong with a program's findings, if anything is."""
    program = programs()[name]
    if not program.is_faulty:
        return findings[0]["summary"] if findings else None
    if not findings:
        return "no finding"
    first, file = findings[0], program.function.__module__.replace(".", "/") + ".py"
    if first["cause"] != program.cause:
        return f"{first['cause']} comes first"
    if program.culprits:
        is_right = (first["file"] or "").endswith(file) and first["line"] in program.culprits
    else:
        is_right = not first["line"]
    return None if is_right else f"the line is {first['file']}:{first['line']}"
