import json
import os
import struct
import sys
from pathlib import Path
from unittest import mock

import pytest
from harness import TESTS, Reports, assert_refused, run
from hypothesis import given
from hypothesis import strategies as st
from synthetic import from_lifetimes, write_trace

from tracer.analysis.leaks.find import find_leaks
from tracer.analysis.replay.view import View
from tracer.failures import Failure
from tracer.reports.commands.leaks import LeaksReport
from tracer.reports.commands.peak import PeakReport
from tracer.reports.commands.script import ScriptReport
from tracer.reports.commands.stat import StatReport
from tracer.reports.commands.usage import UsageReport
from tracer.store import reader
from tracer.store.format import packets
from tracer.store.reader import Trace

REPORTS = ["report", "script", "stat", "leaks", "peak"]
ROWS = from_lifetimes([(at / 10, at / 10 + 0.25 if at % 2 else None, 1 << 20, 1 + at % 3) for at in range(100)])


@pytest.fixture(scope="module")
def sample(tmp_path_factory):
    return Path(write_trace(tmp_path_factory.mktemp("file") / "trace", ROWS, per_chunk=20))


def packets_of(path):
    with open(path, "rb") as file:
        found = packets.scan(file.fileno(), packets.FILE_HEADER.size, path.stat().st_size)
        return [(packet, packets.unpack(file.fileno(), packet)) for packet in found]


def read_everything(path, data):
    """Makes every report of a file with this data. Returns its events and its damage, or two Nones if it is refused."""
    path.write_bytes(data)
    try:
        trace = Trace(str(path))
    except Failure:
        return None, None
    with trace:
        view = View(trace)
        usage = UsageReport(view, ["site", "op", "thread"], True, 10)
        for report in (StatReport(view), PeakReport(view, 10), LeaksReport(view, find_leaks(view, 1), 10), usage):
            json.dumps([report.json(), list(report.lines())])
        return list(map(json.loads, ScriptReport(view, True).json_lines())), trace.damage


@given(st.data())
def test_a_truncated_trace_gives_all_its_whole_packets(sample, data):
    size = data.draw(st.integers(0, sample.stat().st_size))
    whole = [packet for packet, _ in packets_of(sample) if packet.offset + packet.size <= size]
    rows, damage = read_everything(sample.with_name("cut"), sample.read_bytes()[:size])
    if len(whole) < 2:
        assert rows is None
    else:
        everything, _ = read_everything(sample.with_name("cut"), sample.read_bytes())
        assert [row["id"] for row in rows] == [r["id"] for r in everything if r["alloc_ns"] <= whole[-1].end_ns]
        assert bool(damage) == (size != whole[-1].offset + whole[-1].size)


@given(st.data())
def test_a_changed_byte_never_goes_unnoticed(sample, data):
    content = bytearray(sample.read_bytes())
    content[data.draw(st.integers(0, len(content) - 1))] ^= data.draw(st.integers(2, 255))
    rows, damage = read_everything(sample.with_name("changed"), content)
    assert rows is None or damage


def without_packets(path, chosen):
    content, ends = path.read_bytes(), [packets.FILE_HEADER.size, *(p.offset + p.size for p, _ in packets_of(path))]
    return content[: ends[chosen.start]] + content[ends[chosen.stop] :]


@given(st.data())
def test_packets_that_are_missing_from_the_middle_never_go_unnoticed(sample, data):
    count = len(packets_of(sample))
    first = data.draw(st.integers(2, count - 2))
    content = without_packets(sample, range(first, data.draw(st.integers(first + 1, count - 1))))
    assert "missing" in read_everything(sample.with_name("holed"), content)[1]


def test_a_released_trace_with_a_chunk_missing_says_so(tmp_path):
    for path in (TESTS / "released").rglob("*.data"):
        chunks = [at for at, (packet, _) in enumerate(packets_of(path)) if packet.kind == packets.Kind.CHUNK]
        if len(chunks) > 2:
            (tmp_path / "holed").write_bytes(without_packets(path, range(chunks[1], chunks[1] + 1)))
            # The traces of version 1 here do not count their packets, so only the times show a hole.
            is_first_version = packets.FILE_HEADER.unpack_from(path.read_bytes())[1] == 1
            expected = "s of events are missing" if is_first_version else "missing"
            assert expected in Reports(tmp_path / "holed").text("stat")
    assert (tmp_path / "holed").exists()


@given(st.randoms(use_true_random=False))
def test_nonsense_with_valid_checksums_is_refused_or_read(sample, chance):
    parts = packets_of(sample)
    for _ in range(5):
        victim, content = chance.randrange(len(parts)), packets.FILE_HEADER.pack(packets.MAGIC, 1)
        for index, (packet, raw) in enumerate(parts):
            raw = bytearray(raw)
            if index == victim:
                raw[chance.randrange(len(raw))] = chance.choice(b'\0\x7f\xff019-"[{')
            content += packets.pack(packet.kind, packet.start_ns, packet.end_ns, bytes(raw))
        rows, _ = read_everything(sample.with_name("nonsense"), content)
        assert rows is None or len(rows) <= 100


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b"", ["empty"]),
        (b"PERFILE2" + bytes(100), ["not a tensorsnoop trace"]),
        (packets.MAGIC + struct.pack("<I", 99), ["version 99", "Upgrade"]),
        (packets.MAGIC + struct.pack("<I", 1) + b"ab", ["truncated"]),
    ],
)
def test_what_is_no_trace_gets_one_message(tmp_path, content, words):
    (tmp_path / "file").write_bytes(content)
    assert_refused(run("leaks", "-i", tmp_path / "file"), *words)


def test_missing_and_special_files_get_one_message(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    assert_refused(run("stat", cwd=tmp_path), "no trace at tensorsnoop.data", "record")
    assert_refused(run("stat", "-i", tmp_path / "pipe"), "not a regular file")
    assert_refused(run("stat", "-i", tmp_path), "not a regular file")


@pytest.mark.parametrize("command", REPORTS)
def test_an_empty_trace_gives_an_empty_report(tmp_path, command):
    trace = Reports(write_trace(tmp_path / "empty", []))
    assert "0 lost events" in trace.text(command)
    assert "job.py" not in trace.text(command, "--json")


@pytest.mark.parametrize("command", REPORTS)
def test_names_stay_text(tmp_path, command):
    hostile = "a\x1b[2J\nb\udcff\u202eé"
    printed = Reports(write_trace(tmp_path / "trace", ROWS, name=hostile, file=hostile)).text(command)
    assert r"a\x1b[2J\nb\udcff\u202eé" in printed
    assert printed.replace("\n", "").isprintable()


@pytest.mark.parametrize("command", REPORTS)
def test_reading_needs_neither_bcc_nor_torch_nor_capture(sample, command):
    absent = "import sys; sys.modules.update(dict.fromkeys(['bcc', 'torch', 'tracer.capture', 'capstone']))"
    python = [sys.executable, "-c", f"{absent}; from tracer.cli.main import main; main()"]
    assert run(command, "-i", sample, command=python).stdout == Reports(sample).text(command)


@given(st.data())
def test_decoding_ahead_gives_the_same_rows_and_the_same_damage(sample, data):
    content = bytearray(sample.read_bytes())
    content[data.draw(st.integers(0, len(content) - 1))] ^= data.draw(st.integers(0, 1))
    in_turn = read_everything(sample.with_name("changed"), content)
    with mock.patch.object(reader, "_WORTH_A_THREAD", 0):
        assert read_everything(sample.with_name("changed"), content) == in_turn
