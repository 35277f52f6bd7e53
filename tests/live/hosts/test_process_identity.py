import sys

from harness import run

# This program is the first process of a new PID namespace, where it can choose the next PID.
REUSE = """
import subprocess
from tracer.target.process.live import LiveProcess

def start_as_500(word):
    with open("/proc/sys/kernel/ns_last_pid", "w") as last:
        last.write("499")
    return subprocess.Popen(["sleep", word])

first = start_as_500("100")
handle = LiveProcess(first.pid)
first.kill()
first.wait()
second = start_as_500("200")
assert (first.pid, second.pid, handle.alive, LiveProcess(500).alive) == (500, 500, False, True)
try:
    print(handle.copy().command)
except OSError:
    print("gone")
"""


def test_a_background_reader_never_gets_a_later_process_with_the_same_pid(live):
    result = run("-c", REUSE, command=["unshare", "--pid", "--fork", "--mount-proc", sys.executable])
    assert result.stdout == "gone\n", result.stderr
