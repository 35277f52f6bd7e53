"""Counts how often a command decodes each packet of a trace."""

from collections import Counter

import pytest
from click.testing import CliRunner
from released.answers import TRACES, inputs

from tracer.cli import main
from tracer.store.reader import Trace


@pytest.mark.parametrize("name", inputs())
@pytest.mark.parametrize("options", [[], ["--since", "0.3", "--min-growth", "1k"]])
def test_leaks_reads_a_trace_at_most_twice(monkeypatch, name, options):
    reads, read = Counter(), Trace._read

    def counted(trace, packet, wanted):
        reads[trace.path, packet.offset] += 1
        return read(trace, packet, wanted)

    monkeypatch.setattr(Trace, "_read", counted)
    named = [word for path in inputs()[name] for word in ("-i", str(TRACES / path))]
    result = CliRunner().invoke(main.tensorsnoop, ["leaks", *named, *options])
    if name == "cpu":
        # This trace has no allocations, so it is refused before any packet is decoded.
        assert (result.exit_code, reads) == (1, {})
        return
    assert result.exit_code == 0, result.exception
    # A heap that was followed only from some moment on has a replay of its own.
    assert max(reads.values()) <= (3 if name == "explain-heap" else 2), reads
