"""The first process of a PID namespace. An agent that it starts can see only what it starts."""

import json
import subprocess

from protocol import serve

started = {}


def start(*command):
    process = subprocess.Popen(list(map(str, command)), stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
    started[process.pid] = process
    return process.pid


def read(pid):
    line = started[pid].stdout.readline()
    return json.loads(line.removeprefix("ANSWER")) if line.startswith("ANSWER") else line


def tell(pid, *words):
    print(*words, file=started[pid].stdin, flush=True)


def output(*command):
    return subprocess.run(list(map(str, command)), stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True).stdout


def end(pid, signal):
    started[pid].send_signal(signal)
    return started[pid].wait()


serve(globals())
