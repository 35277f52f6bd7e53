"""Jobs that are larger than the pieces in which they are read, or than a limit."""

import itertools
from types import SimpleNamespace

import pytest
from harness import TARGETS, TIMEOUT, Reports, output_of

from tracer.capture import collector
from tracer.capture.options import Options
from tracer.capture.recorder import Recorder
from tracer.capture.session import Session
from tracer.capture.stacks import catalog
from tracer.store.output import Output
from tracer.target.process.live import LiveProcess

JOB, TENSORS = TARGETS / "large.py", 120_000


@pytest.fixture(scope="module")
def crowded(module_live):
    return module_live.start(JOB, "tensors", TENSORS)


def test_the_census_counts_every_tensor(crowded):
    (row,) = (line.split() for line in output_of("census", "-p", crowded.pid).splitlines() if "float32[16]" in line)
    assert f"{TENSORS:,}" in row


@pytest.mark.parametrize("options", [[], ["--sample-bytes", "4k"]])
def test_a_recording_has_every_older_block(live, crowded, options):
    report = live.record(crowded, "-d", 0.5, *options).finish().json("stat")
    # Every other block is one of 64 KiB that the job has leaked.
    assert report["census_bytes"] == 64 * TENSORS + 65536 * (report["census_blocks"] - TENSORS)
    assert report["lost_events"] == 0
    assert any("100,000 largest" in each for each in report["warnings"]) == bool(options)


def test_past_the_limit_on_stacks_events_have_none_and_a_warning_says_so(live, monkeypatch):
    monkeypatch.setattr(catalog, "MAX_STACKS", 100)
    target = live.start(JOB, "stacks", 500)
    with Session(Options(census=False, duration=TIMEOUT), lambda _: None) as session:
        session.follow(LiveProcess(target.pid), is_root=True)
        session.run(lambda: bool(session.recording.warnings), 0.1)
    assert len(session.definitions.stacks) == 100
    assert "distinct stacks" in session.recording.warnings[0]


def record_and_cut_short(target, path, options):
    """Interrupts a recording once it has events, and again as soon as it has ended."""
    said, interruptions = [], itertools.count(1)
    console = SimpleNamespace(say=said.append, status=said.append, show=lambda _: None)
    recorder = Recorder(Output(str(path)), options, console)

    def interruptions_so_far():
        return next(interruptions) if recorder.progress.rows["allocations"] else 0

    recorder.record(LiveProcess(target.pid), False, interruptions_so_far)
    return Reports(path).json("stat")


def test_a_second_interruption_cuts_the_decoding_of_stacks_short_and_keeps_the_events(live, tmp_path, monkeypatch):
    # The recorder then decodes one record at a time, and so falls behind on any machine.
    monkeypatch.setattr(collector, "SLICE_SECONDS", -1)
    report = record_and_cut_short(live.start(JOB, "stacks", 5000), tmp_path / "trace", Options(census=False))
    assert "decoding was cut short, so some of the last events have no stack" in report["warnings"]
    assert report["lost_events"] == 0


def test_a_second_interruption_cuts_the_search_for_holders_short(crowded, tmp_path):
    report = record_and_cut_short(crowded, tmp_path / "trace", Options(census=False, holders=True))
    assert f"the holders in process {crowded.pid} are partial: the search was cut short" in report["warnings"]
