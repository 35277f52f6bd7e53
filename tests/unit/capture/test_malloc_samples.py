"""A sampled block is written once it has lasted, also where the next of malloc's windows is far off."""

from types import SimpleNamespace

import pytest

from tracer.capture.heap import malloc_samples
from tracer.capture.heap.malloc_windows import Cycle
from tracer.model.codes import Domain

SECOND, FIRST, LATER = 10**9, 0x1000, 0x2000


@pytest.fixture
def job(monkeypatch):
    """Two windows of one line have ended, at 10 s and 20 s, and each has sampled a block."""
    in_use, written = {FIRST, LATER}, []
    monkeypatch.setattr(malloc_samples, "head_if_in_use", lambda pages, at, size: (1, 2) if at in in_use else None)
    monkeypatch.setattr(malloc_samples, "domain_of", lambda *_: Domain.MALLOC)
    monkeypatch.setattr(malloc_samples, "line_of", lambda *_: (1,))
    kept = SimpleNamespace(begin=lambda piece: written.append(piece.address), end=lambda _: None)
    reading = SimpleNamespace(pages=None, definitions=None, bytes_inside=lambda *_: 0, type_of=lambda *_: None)
    samples = malloc_samples.MallocSamples(1, SimpleNamespace(delete=lambda _: None), kept, ())
    for window, address in enumerate((FIRST, LATER), 1):
        samples.took(address, 64, window, 7, 1)
        samples.end_cycle(Cycle(window, 1.0, 10 * window * SECOND, 0), reading)
    return SimpleNamespace(in_use=in_use, written=written, at=lambda s: samples.confirm_newest(s * SECOND, reading))


def test_the_newest_windows_block_is_written_once_it_has_lasted_with_no_further_window(job):
    job.at(21)
    assert job.written == []
    job.at(23)
    job.at(25)
    assert job.written == [FIRST, LATER]


def test_a_block_that_was_freed_after_its_window_is_no_evidence_that_its_line_keeps_memory(job):
    job.in_use.remove(LATER)
    job.at(23)
    assert job.written == []
