"""Starts targets and the real command, and waits for them by handshake."""

import contextlib
import json
import os
import queue
import signal
import socket
import subprocess
import sys
import threading
import time
from pathlib import Path

from click.testing import CliRunner

from tracer.cli.main import tensorsnoop

TESTS = Path(__file__).parents[1]
TARGETS = TESTS / "targets"
CASES = TESTS / "cases"
COMMAND = [os.environ.get("TENSORSNOOP_TEST_COMMAND", str(Path(sys.executable).with_name("tensorsnoop")))]
BECOME_NOBODY = ["setpriv", "--reuid=65534", "--regid=65534", "--clear-groups"]
_PRIVATE = [folder for folder in TESTS.parents if not folder.stat().st_mode & 0o001]
_EXPOSE = ["unshare", "--mount", TESTS / "support/expose-checkout", _PRIVATE[-1], TESTS.parent] if _PRIVATE else []
# This prefix also lets the user `nobody` reach the checkout, which may be in a private home folder.
AS_NOBODY = [*_EXPOSE, *BECOME_NOBODY]
# The scripts that run tests under an emulator say how much slower it is.
SLOWDOWN = int(os.environ.get("TENSORSNOOP_TEST_SLOWDOWN", 1))
TIMEOUT = 120 * SLOWDOWN


class Lines:
    """Reads a pipe's lines, with a time limit on every wait."""

    def __init__(self, pipe):
        self.seen = []
        self._queue = queue.Queue()
        threading.Thread(target=self._pump, args=(pipe,), daemon=True).start()

    def _pump(self, pipe):
        for line in pipe:
            self._queue.put(line.rstrip("\n"))
        self._queue.put(None)

    def until(self, prefix):
        while (line := self._queue.get(timeout=TIMEOUT)) is not None:
            self.seen.append(line)
            if line.startswith(prefix):
                return line[len(prefix) :].strip()
        raise AssertionError(f"no line starts with {prefix!r}:\n" + "\n".join(self.seen))

    def so_far(self):
        """Gives the lines that have come, without waiting for more."""
        while not self._queue.empty():
            line = self._queue.get()
            assert line is not None, "\n".join(self.seen)
            self.seen.append(line)
        return "\n".join(self.seen)

    def rest(self):
        self.seen += iter(lambda: self._queue.get(timeout=TIMEOUT), None)
        self._queue.put(None)
        return "\n".join(self.seen)


class Started:
    def __init__(self, command, **options):
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        self.popen = subprocess.Popen(list(map(str, command)), text=True, start_new_session=True, **pipes | options)
        self.pid = self.popen.pid
        self.out, self.err = Lines(self.popen.stdout), Lines(self.popen.stderr)

    def tell(self, line="go"):
        self.popen.stdin.write(f"{line}\n")
        self.popen.stdin.flush()

    def answer(self):
        try:
            return json.loads(self.out.until("ANSWER"))
        except AssertionError as error:
            raise AssertionError(f"{error}\n{self.err.rest()}") from None

    def ask(self, line="go"):
        """Has a target of targets/protocol.py do one thing, and gives what it returned."""
        self.tell(line)
        return self.answer()

    def wait(self):
        return self.popen.wait(TIMEOUT)

    def kill(self):
        """Kills the process and its children, which are in the process group that it leads."""
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.pid, signal.SIGKILL)
        self.popen.wait()


class Recording(Started):
    def __init__(self, path, arguments, prefix=(), command=COMMAND, **options):
        super().__init__([*prefix, *command, "record", "-o", path, *arguments], **options)
        self.trace = Reports(path)

    def attached(self):
        try:
            self.err.until("tensorsnoop: attached")
        except AssertionError as error:
            raise AssertionError(f"the recorder ended with status {self.wait()}, and {error}") from None
        return self

    def await_census(self):
        eventually(lambda: self.trace.json("stat")["processes"][0]["has_census"])

    def await_names(self):
        eventually(lambda: self.trace.json("peak")["are_categories_inferred"])

    def finish(self):
        assert self.wait() == 0, self.err.rest()
        return self.trace

    def stop(self):
        self.popen.send_signal(signal.SIGINT)
        return self.finish()


def run(*arguments, command=COMMAND, **options):
    words = list(map(str, [*command, *arguments]))
    return subprocess.run(words, capture_output=True, text=True, timeout=TIMEOUT, **options)


def output_of(*arguments):
    result = run(*arguments)
    assert result.returncode == 0, result.stderr
    return result.stdout


def assert_refused(result, *words, status=1):
    assert result.returncode == status, result.stderr
    assert "Traceback" not in result.stderr
    errors = [line for line in result.stderr.splitlines() if "rror: " in line]
    assert len(errors) == 1, result.stderr
    for word in words:
        assert word in errors[0]


def output_in_process(*arguments, **options):
    """Runs a command in this process, as starting Python takes longer than most commands do, and returns its output."""
    result = CliRunner().invoke(tensorsnoop, list(map(str, arguments)), catch_exceptions=False, **options)
    assert result.exit_code == 0, result.output
    return result.stdout


class Reports:
    """Runs the commands that read one trace, in this process."""

    def __init__(self, path):
        self.path = Path(path)

    def text(self, command, *arguments):
        return output_in_process(command, "-i", self.path, *arguments)

    def json(self, command, *arguments):
        return json.loads(self.text(command, "--json", *arguments))

    def events(self, kind, *arguments):
        events = map(json.loads, self.text("script", "--json", *arguments).splitlines())
        return [event for event in events if event["type"] == kind]

    def allocations(self, *arguments):
        return [row for row in self.events("allocation", *arguments) if row["origin"] == "traced"]

    def of_size(self, size, *arguments):
        return [row for row in self.allocations(*arguments) if row["bytes"] == size]


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def eventually(attempt):
    """Calls `attempt` until it returns a true value, and returns that value."""
    deadline = time.monotonic() + TIMEOUT
    while not (result := attempt()):
        assert time.monotonic() < deadline
        time.sleep(0.1)
    return result


def children_of(pid):
    children = []
    for task in Path(f"/proc/{pid}/task").glob("*"):
        with contextlib.suppress(OSError):
            children += map(int, (task / "children").read_text().split())
    return children


def marked_line(path, mark="# CULPRIT"):
    (number,) = [number for number, line in enumerate(Path(path).read_text().splitlines(), 1) if mark in line]
    return number


def python_frames(allocation):
    """Returns the Python frames of an allocation's stack as (file, line, name), innermost first."""
    return [(f["file"], f["line"], f["name"]) for f in allocation["stack"] if f["language"] == "python"]


def names(event):
    return [frame["name"] for frame in event["stack"]]


def assert_in_order(found, *expected):
    """Asserts that `expected` is a subsequence of `found`. Each `in` consumes the iterator up to its match."""
    remaining = iter(found)
    assert all(name in remaining for name in expected), " < ".join(map(str, found))


def code_of(pid, name):
    with open(f"/proc/{pid}/maps") as maps:
        (fields,) = [line.split() for line in maps if name in line and " r-xp " in line]
    start, end = (int(bound, 16) for bound in fields[0].split("-"))
    with open(f"/proc/{pid}/mem", "rb") as memory:
        return os.pread(memory.fileno(), end - start, start)


def with_only(capabilities):
    """Returns a prefix that runs a command as the user `nobody`, with these capabilities and no others."""
    granted = ",".join(["-all", *(f"+{name}" for name in capabilities)])
    sets = [f"--{name}={granted}" for name in ("inh-caps", "ambient-caps", "bounding-set")]
    return [*BECOME_NOBODY, *sets]
