import struct

import pytest
from hypothesis import given
from hypothesis import strategies as st

from probes.assembly import PLACEHOLDER
from tracer.capture.bpf import bytecode, compiled
from tracer.capture.bpf.programs import preallocated
from tracer.capture.sources.registry import SOURCES, assembly_of
from tracer.failures import Failure
from tracer.target.arch import BY_ELF_MACHINE


@pytest.mark.parametrize("machine", BY_ELF_MACHINE)
def test_the_compiled_programs_are_those_of_the_source(machine):
    architecture = BY_ELF_MACHINE[machine]
    shipped = compiled.read_shipped(compiled.shipped_path(architecture))
    digest = compiled.digest_of(compiled.source_of(assembly_of(SOURCES), architecture))
    assert shipped.source_digest == digest, "probes/compiled is stale: run scripts/build-probes"
    wanted = {name for each in SOURCES for name in (*each.bpf.uprobes, *each.bpf.clock_programs, *each.bpf.tracepoints)}
    assert wanted <= shipped.compiled.programs.keys()


@pytest.mark.parametrize("machine", BY_ELF_MACHINE)
def test_no_program_can_write_to_a_process_signal_it_or_change_a_result(machine):
    probe_read_user, probe_write_user, override_return, send_signal, send_signal_thread = 112, 36, 58, 109, 117
    programs = compiled.read_shipped(compiled.shipped_path(BY_ELF_MACHINE[machine])).compiled.programs
    called = {value for code in programs.values() for op, value in struct.iter_unpack("<B3xi", code) if op == 0x85}
    assert probe_read_user in called
    assert not called & {probe_write_user, override_return, send_signal, send_signal_thread}


@given(st.data())
def test_damage_to_the_compiled_programs_is_refused_or_harmless(tmp_path_factory, data):
    whole, path = compiled.shipped_path().read_bytes(), tmp_path_factory.getbasetemp() / "damaged.bpf"
    at = data.draw(st.integers(0, len(whole) - 1))
    path.write_bytes(whole[:at] + data.draw(st.sampled_from([b"", bytes([whole[at] ^ 4]) + whole[at + 1 :]])))
    try:
        assert compiled.read_shipped(path) == compiled.read_shipped(compiled.shipped_path())
    except Failure as failure:
        assert "Install tensorsnoop again" in str(failure)


def load_constant(value):
    return struct.pack("<BBhIII", 0x18, 1, 0, value & 0xFFFFFFFF, 0, value >> 32)


@given(st.lists(st.integers(0, (1 << 64) - 1), min_size=1))
def test_placeholders_get_their_values_and_other_constants_stay(values):
    other = load_constant(PLACEHOLDER) + struct.pack("<BBhI", 0xB7, 1, 0, PLACEHOLDER)
    program = other.join(load_constant(PLACEHOLDER << 32 | at) for at in range(len(values)))
    assert bytecode.with_host_values(program, values) == other.join(map(load_constant, values))


def test_preallocated_maps_are_small():
    maps = compiled.read_shipped(compiled.shipped_path()).compiled.maps
    shapes = {name: preallocated(name, shape) for name, shape in maps.items()}
    assert not any(shape.flags for shape in shapes.values())
    assert sum(shape.entries * (shape.key_size + shape.value_size) for shape in shapes.values()) < 100 << 20
    assert shapes["threads"].entries >= 2000
