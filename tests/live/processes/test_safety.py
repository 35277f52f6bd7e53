import ctypes
import itertools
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
_TAIL_CALL = (0x85, 12)  # BPF_JMP | BPF_CALL, with BPF_FUNC_tail_call.
_PER_CPU_MAPS = {5, 6, 10}  # BPF_MAP_TYPE_PERCPU_HASH, PERCPU_ARRAY and LRU_PERCPU_HASH.


def test_results_are_the_same_when_tracers_are_killed_at_random_moments(live):
    target = live.start("steps.py", "errors")
    expected = target.ask("train 300")
    chance = random.Random(2)
    modes = [[], ["--ops"], ["--heap-budget", "50%"], ["--ops", "--heap"]]
    # Half are killed around the moment of attaching, and half once the probes are live.
    for awaits_probes, options in itertools.product([False, True], modes):
        recording = live.launch("-p", target.pid, *options)
        kill_at = time.monotonic() + chance.uniform(0.3, 1.5)
        if awaits_probes:
            recording.attached()
            kill_at = time.monotonic() + chance.uniform(0, 0.3)
        time.sleep(max(0, kill_at - time.monotonic() - 0.05))
        target.tell("train 300")
        time.sleep(chance.uniform(0, 0.1))
        recording.kill()
        assert target.answer() == expected
        if awaits_probes:
            assert not recording.trace.json("stat")["complete"]


def links_of(pid):
    """Returns what the kernel says of each BPF link that a process has."""
    return subprocess.run(["grep", "-rhs", "_type:", f"/proc/{pid}/fdinfo"], capture_output=True, text=True).stdout


def test_a_tracer_that_is_killed_in_a_window_leaves_the_c_library_as_it_was(live):
    target = live.start("steps.py", "errors")
    expected, code = target.ask("train 300"), code_of(target.pid, "libc.so")
    recording = live.record(target, "--heap-budget", "90%")
    assert target.ask("train 300") == expected

    def links_in_a_window():
        links = links_of(recording.pid)
        return links if code_of(target.pid, "libc.so") != code else None

    assert "retprobe" not in eventually(links_in_a_window)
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
    """Returns the opcode and the immediate of each instruction, as the verifier left them."""
    code, info = ctypes.create_string_buffer(1 << 20), ctypes.create_string_buffer(64)
    # In struct bpf_prog_info, xlated_prog_len is at offset 20 and xlated_prog_insns at 32.
    struct.pack_into("I", info, 20, len(code))
    struct.pack_into("Q", info, 32, ctypes.addressof(code))
    syscall.bpf(_OBJECT_INFO, "IIQ", program, 40, info)
    return [(op, value) for op, value in struct.iter_unpack("B3xi", code.raw[: struct.unpack_from("I", info, 20)[0]])]


def test_no_uprobe_program_can_be_given_the_per_cpu_private_stack(live):
    """The kernel gives no private stack to a program that has a tail call."""
    loaded, names = Programs(assembly_of(SOURCES), 4096).loaded, [name for each in SOURCES for name in each.bpf.uprobes]
    assert len(names) >= 9
    assert [name for name in names if _TAIL_CALL not in loaded_instructions(loaded[name])] == []


def test_no_map_is_per_cpu(live):
    kinds = {name: each.shape.kind for name, each in Programs(assembly_of(SOURCES), 4096).maps.items()}
    assert "threads" in kinds
    assert not _PER_CPU_MAPS & set(kinds.values())
