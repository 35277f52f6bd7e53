"""What a later version may add to a trace is passed over, and the rest is read."""

import json

import numpy as np
import pytest
from harness import Reports
from synthetic import START, from_lifetimes, write_trace

from tracer.model.codes import Gauge
from tracer.model.definitions import Definitions
from tracer.model.schema import GAUGE
from tracer.store.format import columns, notes, packets
from tracer.store.format.packets import Damaged, Kind
from tracer.store.reader import Trace

ROWS = from_lifetimes([(1, 2, 100, 1), (3, None, 200, 2), (4, None, 400, 3)])
SOUND_NOTES = {"names": [[1, "a"]]}


def rewritten(path, change):
    """Writes a trace, with `change` applied to the tables of its first chunk."""
    write_trace(path, ROWS)
    content, is_changed = path.read_bytes()[: packets.FILE_HEADER.size], False
    with open(path, "rb") as file:
        for packet in packets.scan(file.fileno(), len(content), path.stat().st_size):
            raw = packets.unpack(file.fileno(), packet)
            if packet.kind == Kind.CHUNK and not is_changed:
                decoded, is_changed = columns.decode(packets.Payload(file.fileno(), packet)), True
                tables = {each[0]: columns.as_table(*each) for each in decoded}
                change(tables)
                raw = columns.encode(tables)
            content += packets.pack(packet.kind, packet.start_ns, packet.end_ns, raw)
    path.write_bytes(content)
    return Reports(path)


def assert_warned_and_not_damaged(trace):
    with Trace(str(trace.path)) as opened:
        list(opened.chunks())
        assert opened.damage is None
    assert "a newer tensorsnoop" in trace.text("stat")


@pytest.mark.parametrize("column", ["source", "domain"])
def test_a_block_of_an_unknown_kind_is_passed_over(tmp_path, column):
    trace = rewritten(tmp_path / "trace", lambda tables: tables["allocations"][column].put(1, 15))
    assert [row["bytes"] for row in trace.allocations()] == [100, 400]
    assert_warned_and_not_damaged(trace)


def test_an_unknown_state_is_read_as_unknown(tmp_path):
    trace = rewritten(tmp_path / "trace", lambda tables: tables["allocations"]["state"].put(0, 99))
    assert [row["state"] for row in trace.allocations()] == ["unknown", "live", "live"]
    assert_warned_and_not_damaged(trace)


def test_an_unknown_gauge_is_passed_over(tmp_path):
    readings = np.array([(START + 5, 1, 1, 0, 200), (START + 5, 2, 1, 0, Gauge.ANONYMOUS)], GAUGE)
    trace = rewritten(tmp_path / "trace", lambda tables: tables.update(gauges=readings))
    with Trace(str(trace.path)) as opened:
        assert [value for chunk in opened.chunks() for value in chunk["gauges"]["value"]] == [2]
        assert (opened.has_unknown_codes, opened.damage) == (True, None)


def test_unknown_keys_of_notes_are_passed_over():
    definitions = Definitions()
    notes.apply(json.dumps({"recording": {"host": "a", "later": [1]}, "later": {}}).encode(), definitions, 0)
    assert definitions.recording.host == "a"


@pytest.mark.parametrize(
    "wrong",
    [
        SOUND_NOTES | {"recording": {"host": 1}},
        SOUND_NOTES | {"recording": {"losses": {"frees": "1"}}},
        SOUND_NOTES | {"frames": [{}]},
        SOUND_NOTES | {"threads": [[1]]},
        [],
    ],
)
def test_notes_of_the_wrong_type_are_damage_and_change_nothing(wrong):
    definitions = Definitions()
    with pytest.raises(Damaged, match="malformed"):
        notes.apply(json.dumps(wrong).encode(), definitions, 0)
    assert definitions == Definitions()


def test_a_trace_of_tensors_alone_keeps_version_1(tmp_path):
    with Trace(write_trace(tmp_path / "trace", ROWS)) as trace:
        assert trace.version == 1
