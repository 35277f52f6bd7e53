"""Records a program of the corpus with the real command, and saves what the program says that it leaked."""

import contextlib
import json
import sys

from harness import TESTS, Recording, Started

from tracer.store.reader import Trace

# The arguments of `record`, and the number of busy processes beside the programs.
CONDITIONS = {
    "quiet": (["-d", 15], 0),
    "contended": (["-d", 15], 2),
    "budget": (["-d", 60, "--budget", "1%"], 0),
}


@contextlib.contextmanager
def contention(count):
    spinners = [Started([sys.executable, "-c", "while True: pass"]) for _ in range(count)]
    try:
        yield
    finally:
        for spinner in spinners:
            spinner.kill()


def _true_rate(log, trace, is_partial):
    """Returns the bytes a second that the program leaked while it was recorded."""
    with Trace(str(trace)) as opened:
        start, end = opened.start_ns, opened.end_ns
    events = [tuple(map(int, line.split())) for line in log.read_text().splitlines()]
    events = [(time, size) for time, size in events if start <= time <= end]
    span = events[-1][0] - events[0][0] if is_partial and len(events) > 1 else end - start
    return round(1e9 * sum(size for _, size in events) / span)


def record(folder, name, program, seed, arguments):
    trace, log = folder / f"{name}.data", folder / f"{name}.log"
    for old in (trace, log):
        old.unlink(missing_ok=True)
    target = Started([sys.executable, "-m", "corpus", name, seed, log], cwd=TESTS)
    try:
        target.out.until("READY")
        Recording(trace, ["-p", target.pid, *arguments, *(["--heap"] if program.part == "heap" else [])]).finish()
        assert target.popen.poll() is None, target.err.rest()
    finally:
        target.kill()
    truth = {"label": program.label, "part": program.part, "seed": seed, "culprits": program.culprits}
    truth |= {"module": program.run.__module__, "bytes_per_second": _true_rate(log, trace, program.is_partial)}
    trace.with_suffix(".json").write_text(json.dumps(truth) + "\n")
    log.unlink()
