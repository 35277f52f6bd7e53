"""Whatever happens to the tracer, the target's results stay the same and every loss is reported."""

import random
import signal
import time
from collections import Counter

from harness import code_of, eventually, python_frames

from tracer.capture.bpf import programs
from tracer.capture.options import Options
from tracer.capture.session import Session
from tracer.capture.sources.registry import assembly_of, wanted_sources
from tracer.model.codes import State
from tracer.model.schema import ALLOCATION
from tracer.model.tables import join
from tracer.target.process.live import LiveProcess


def test_64_threads_allocate_at_once(live, bare):
    trace, tids = live.trace(bare(), "side_by_side 64 2000")
    report = trace.json("report", "--sort", "thread")
    found = {row["tid"]: (row["count"], row["bytes"], row["live_bytes"]) for row in report["rows"]}
    assert found == {tid: (2000, 2000 * (7000 + number), 0) for number, tid in enumerate(tids)}
    assert not any(report["losses"].values())


def test_in_a_fork_storm_each_child_is_recorded_or_counted(live, bare):
    target = bare()
    expected = target.ask("checksum 50") % 100
    trace, children = live.trace(target, "fork_storm 200")
    totals = trace.json("stat")
    recorded = {each["pid"] for each in totals["processes"]} - {target.pid}
    assert {status for _, status in children} == {expected}
    assert recorded <= {pid for pid, _ in children}
    assert len(recorded) + totals["losses"]["processes"] == 200
    assert recorded


def test_a_stopped_collector_never_holds_the_target_up(live, bare):
    target = bare()
    expected = target.ask("checksum 20000")
    recording = live.record(target, "--buffer-size", "64k")
    recording.popen.send_signal(signal.SIGSTOP)
    assert target.ask("checksum 20000") == expected
    recording.popen.send_signal(signal.SIGCONT)
    totals = recording.stop().json("stat")
    assert totals["allocations"] + totals["losses"]["allocations"] == 19999
    assert totals["lost_events"] > 30000
    assert totals["live"] == 0


def record_here(target, request, **options):
    """Records one request in this process, and returns the target's answer, the allocations and the losses."""
    with Session(Options(census=False, **options), print) as session:
        session.follow(LiveProcess(target.pid), is_root=True)
        answer, chunks = target.ask(request), []
        session.collector.drain(chunks.append, last=True)
    return answer, join([chunk["allocations"] for chunk in chunks], ALLOCATION), Counter(session.recording.losses)


def test_full_maps_lose_stacks_or_samples_and_say_so(live, bare, monkeypatch):
    compiled = programs.compiled_probes(assembly_of(wanted_sources(Options())))
    for name in ("threads", "codes", "announced", "rules", "watched"):
        compiled.maps[name] = compiled.maps[name]._replace(entries=2)
    monkeypatch.setattr(programs, "compiled_probes", lambda _: compiled)
    target = bare()
    expected = target.ask("checksum 300")

    answer, rows, losses = record_here(target, "checksum 300")
    assert (answer, rows["bytes"].tolist(), set(rows["state"])) == (expected, list(range(1, 300)), {State.FREED})
    assert losses["stacks"] == (rows["stack"] == 0).sum() == 299
    _, rows, losses = record_here(target, "side_by_side 8 100")
    assert (len(rows), losses["stacks"]) == (800, (rows["stack"] == 0).sum())
    _, rows, losses = record_here(target, "hold 10 5000", sample_bytes=1)
    assert (len(rows), losses["allocations"]) == (2, 8)


def test_preallocated_maps_give_the_same_blocks_and_stacks(live, bare, monkeypatch):
    """This forces the maps of kernels before 6.1. scripts/test-kernel runs on such kernels."""
    monkeypatch.setattr(programs.features, "can_allocate_in_programs", lambda: False)
    _, rows, losses = record_here(bare(), "side_by_side 8 100", sample_bytes=1)
    assert Counter(rows["bytes"].tolist()) == {7000 + number: 100 for number in range(8)}
    assert (set(rows["state"]), rows["stack"].all(), losses.total()) == ({State.FREED}, True, 0)


def test_recursion_1000_deep_keeps_its_innermost_frames_and_is_marked(live, bare):
    target = bare()
    trace, _ = live.trace(target, "recurse_through_native 1000")
    (row,) = trace.allocations()
    assert row["stack_cut"]
    assert [name for _, _, name in python_frames(row)[:3]] == ["witness", "<lambda>", "recurse_through_native"]
    assert trace.json("stat")["losses"]["cut_stacks"] == 1


def test_two_tracers_see_the_same_and_one_outlives_the_other(live, bare):
    target = bare()
    expected = target.ask("checksum 500")
    first, second = live.record(target), live.record(target, "--no-native")
    assert target.ask("checksum 500") == expected
    seen = [(row["address"], row["bytes"], row["state"]) for row in first.stop().allocations()]
    target.ask("allocate 9001")
    *both, last = [(row["address"], row["bytes"], row["state"]) for row in second.stop().allocations()]
    assert (len(seen), both, last[1]) == (499, seen, 9001)


def test_attaching_and_detaching_with_random_kills_changes_nothing(live, bare):
    """scripts/soak has 200 cycles of the whole command."""
    target, chance = bare(), random.Random(8)
    expected, pristine = target.ask("checksum 3000"), code_of(target.pid, "libc10.so")
    for _ in range(12):
        recording = live.launch("-p", target.pid, "--no-census", *chance.choice([[], ["--budget", "1%"]]))
        if chance.random() < 0.7:
            recording.attached()
        else:
            time.sleep(chance.uniform(0.1, 0.6))
        target.tell("checksum 3000")
        time.sleep(chance.uniform(0, 0.02))
        recording.kill()
        assert target.answer() == expected
    assert eventually(lambda: code_of(target.pid, "libc10.so") == pristine)
