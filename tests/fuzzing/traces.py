"""Trace files, and the reports over them. An input has its packets unpacked, so their checksums are always right."""

import contextlib
import io
import json
import os
import random
import re
import struct
import tempfile

from harness import TESTS
from synthetic import from_lifetimes, write_trace

from tracer.cli.main import tensorsnoop
from tracer.failures import Failure
from tracer.store.format import packets

COMMANDS = [
    "stat",
    "leaks --min-growth 1",
    "peak",
    "report",
    "report -s site,op,thread,node",
    "script --native",
    "steps",
    "explain",
]
# Commands are imported when they are first asked for, and atheris sees only what is imported now.
for _command in COMMANDS:
    tensorsnoop.get_command(None, _command.split()[0])
SEPARATOR = b"\n--block--\n"
_HEADER = struct.Struct("<Bqq")
_LITERAL = re.compile(rb'(?<=[:,\[])(-?[\d.]+|null|true|false|"[^"]*")(?=[,\]}])')
_EXTREMES = [0, 1, -1, 2, 255, 1 << 31, 1 << 32, 1 << 62, (1 << 63) - 1, -(1 << 63), (1 << 64) - 1, 1e300, -1e300]
_EXTREMES += [float("nan"), float("inf"), None, True, False, "", "\0", "\udcff", "exit", "signal", [], {}]


def unpacked(path):
    with open(path, "rb") as file:
        found = packets.scan(file.fileno(), packets.FILE_HEADER.size, os.path.getsize(path))
        return SEPARATOR.join(
            _HEADER.pack(each.kind, each.start_ns, each.end_ns) + packets.unpack(file.fileno(), each) for each in found
        )


def packed(data):
    parts = (part for part in data.split(SEPARATOR) if len(part) >= _HEADER.size)
    header = packets.FILE_HEADER.pack(packets.MAGIC, 1)
    return header + b"".join(packets.pack(*_HEADER.unpack_from(part), part[_HEADER.size :]) for part in parts)


def seeds():
    rows = from_lifetimes([(at / 4, at / 4 + 0.6 if at % 2 else None, 1 << 20, 1 + at % 3) for at in range(24)])
    with tempfile.TemporaryDirectory() as folder:
        traces = [unpacked(write_trace(f"{folder}/trace", rows, per_chunk=12)), unpacked(TESTS / "data/version-1.data")]
    return [bytes([command]) + trace for trace in traces for command in range(2 * len(COMMANDS))]


def mutate(data, seed):
    """Replaces one JSON literal with an extreme value. Random bytes would seldom leave the JSON valid."""
    chance = random.Random(seed)
    # The kind of field is chosen first, so that the thousands of frames do not crowd out the rest.
    by_key = {}
    for literal in _LITERAL.finditer(data):
        by_key.setdefault(re.sub(rb"\d", b"", data[max(0, literal.start() - 6) : literal.start()]), []).append(literal)
    if not by_key:
        return data
    chosen = chance.choice(chance.choice(list(by_key.values())))
    return data[: chosen.start()] + json.dumps(chance.choice(_EXTREMES)).encode() + data[chosen.end() :]


def check(data):
    # The first byte chooses the command and whether it prints JSON. A missing byte sums to 0.
    command, as_json = divmod(sum(data[:1]) % (2 * len(COMMANDS)), 2)
    printed = io.TextIOWrapper(io.BytesIO(), errors="backslashreplace")
    with tempfile.NamedTemporaryFile() as file, contextlib.suppress(Failure):
        file.write(packed(data[1:]))
        file.flush()
        with contextlib.redirect_stdout(printed), contextlib.redirect_stderr(io.StringIO()):
            arguments = [*COMMANDS[command].split(), "-i", file.name]
            if as_json:
                arguments.append("--json")
            tensorsnoop.main(arguments, standalone_mode=False)
