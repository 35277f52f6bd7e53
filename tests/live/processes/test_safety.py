import ctypes
import random
import struct
import subprocess
import time
from collections import Counter

from harness import code_of, eventually, python_frames

from tracer.capture.bpf import syscall
from tracer.capture.bpf.programs import Programs
from tracer.capture.sources.registry import SOURCES, assembly_of

_OBJECT_INFO = 15
_TAIL_CALL = 12


def test_results_are_the_same_when_tracers_are_killed_at_random_moments(live):
    target = live.start("steps.py", "errors")
    expected = target.ask("train 300")
    chance = random.Random(2)
    for round_ in range(8):
        recording = live.launch(
            "-p", target.pid, *([], ["--ops"], ["--heap-budget", "50%"], ["--ops", "--heap"])[round_ % 4]
        )
        # Half are killed around the moment of attaching, and half once the probes are live.
        kill_at = time.monotonic() + chance.uniform(0.3, 1.5)
        if round_ >= 4:
            recording.attached()
            kill_at = time.monotonic() + chance.uniform(0, 0.3)
        time.sleep(max(0, kill_at - time.monotonic() - 0.05))
        target.tell("train 300")
        time.sleep(chance.uniform(0, 0.1))
        recording.kill()
        assert target.answer() == expected
        if round_ >= 4:
            assert not recording.trace.json("stat")["complete"]


def links_of(pid):
    """Returns what the kernel says of each BPF link that a process has."""
    return subprocess.run(["grep", "-rhs", "_type:", f"/proc/{pid}/fdinfo"], capture_output=True, text=True).stdout


def test_a_tracer_that_is_killed_in_a_window_leaves_the_c_library_as_it_was(live):
    target = live.start("steps.py", "errors")
    expected, code = target.ask("train 300"), code_of(target.pid, "libc.so")
    recording = live.record(target, "--heap-budget", "90%")
    assert target.ask("train 300") == expected
    links = eventually(lambda: (found := links_of(recording.pid)) and code_of(target.pid, "libc.so") != code and found)
    assert "retprobe" not in links
    recording.kill()
    eventually(lambda: code_of(target.pid, "libc.so") == code)
    assert target.ask("train 300") == expected


def test_threads_that_preempt_each_other_inside_the_probes_keep_their_own_stacks(live, bare):
    threads, rounds = 16, 3000
    trace, tids = live.trace(bare(), f"crowd {threads} {rounds}")
    found = Counter(
        (row["tid"], row["bytes"], sum(name == "descend" for _, _, name in python_frames(row)), row["state"])
        for row in trace.allocations()
    )
    assert found == {(tid, 5000 + number, 61 + number, "freed"): rounds for number, tid in enumerate(tids)}


def loaded_instructions(program):
    """The program as the verifier left it, as (opcode, immediate)."""
    code, info = ctypes.create_string_buffer(1 << 20), ctypes.create_string_buffer(64)
    struct.pack_into("I", info, 20, len(code))
    struct.pack_into("Q", info, 32, ctypes.addressof(code))
    syscall.bpf(_OBJECT_INFO, "IIQ", program, 40, info)
    return [(op, value) for op, value in struct.iter_unpack("B3xi", code.raw[: struct.unpack_from("I", info, 20)[0]])]


def test_no_uprobe_program_can_be_given_the_per_cpu_private_stack(live):
    loaded, names = Programs(assembly_of(SOURCES), 4096).loaded, [name for each in SOURCES for name in each.bpf.uprobes]
    assert len(names) >= 9
    assert [name for name in names if (0x85, _TAIL_CALL) not in loaded_instructions(loaded[name])] == []


def test_no_map_is_per_cpu(live):
    kinds = {name: each.shape.kind for name, each in Programs(assembly_of(SOURCES), 4096).maps.items()}
    assert "threads" in kinds
    assert not {5, 6, 10} & set(kinds.values())
