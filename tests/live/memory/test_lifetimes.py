import itertools
import signal

CUDA, XPU = 1, 12


def test_addresses_are_reused_and_ids_are_not(live, bare):
    trace, _ = live.trace(bare(), "churn 4096 500")
    rows = trace.allocations()
    assert len({row["id"] for row in rows}) == 500
    assert len({row["address"] for row in rows}) < 100
    assert all(row["alloc_ns"] < row["free_ns"] < after["alloc_ns"] for row, after in itertools.pairwise(rows))


def test_frees_pair_across_threads_and_older_blocks_are_counted(live, bare):
    target = bare()
    older = target.ask("allocate 100")
    recording = live.record(target)
    freed, kept = target.ask("hold 2 200")
    target.ask(f"release_elsewhere {freed}")
    target.ask(f"release {older}")
    trace = recording.stop()
    assert [(row["address"], row["tid"], row["state"]) for row in trace.allocations()] == [
        (freed, target.pid, "freed"),
        (kept, target.pid, "live"),
    ]
    assert trace.json("stat")["older_frees"] == 1


def test_each_device_has_its_own_addresses_peak_and_failures(live, bare):
    target = bare()
    recording = live.record(target)
    for change, kind, index in [(512, CUDA, 0), (2048, CUDA, 1), (1024, XPU, 0), (-512, CUDA, 0)]:
        # CUDA's unified addressing keeps a process's GPUs from sharing an address.
        target.ask(f"report {0x7000_0000_0000 + (index << 20)} {change} {kind} {index}")
    target.ask(f"report 4096 -64 {CUDA} 0")
    target.ask(f"report_failure {5 << 30} {CUDA} 1")
    trace = recording.stop()
    assert [(row["device"], row["bytes"], row["state"]) for row in trace.allocations()] == [
        ("cuda:0", 512, "freed"),
        ("cuda:1", 2048, "live"),
        ("xpu:0", 1024, "live"),
    ]
    assert trace.json("peak")["device"] == "cuda:1"
    assert trace.json("peak", "--device", "xpu")["bytes"] == 1024
    totals = trace.json("stat", "--device", "cuda")
    assert (totals["allocated_bytes"], totals["older_frees"]) == (2560, 1)
    assert [(failure["device"], failure["bytes"]) for failure in totals["out_of_memory"]] == [("cuda:1", 5 << 30)]


def ask_with_the_recorder_stopped(recording, target, request):
    recording.popen.send_signal(signal.SIGSTOP)
    target.ask(request)
    recording.popen.send_signal(signal.SIGCONT)


def test_lost_frees_are_counted_and_end_only_their_own_blocks(live, bare):
    target = bare()
    recording = live.record(target, "--buffer-size", "16k")
    target.ask("hold 3 111")
    ask_with_the_recorder_stopped(recording, target, "hold_then_release 5000 50000")
    trace = recording.stop()

    seen = trace.of_size(50000)
    assert {row["state"] for row in seen} == {"unknown"}
    assert [row["state"] for row in trace.of_size(111)] == ["live"] * 3
    assert trace.json("stat")["lost_events"] == 10_000 - len(seen)
    assert trace.json("leaks", "--min-growth", "1")["sites"] == []
    for command in ("report", "script", "stat", "leaks", "peak"):
        assert f"{10_000 - len(seen):,} lost events" in trace.text(command)


def test_when_even_the_lost_frees_overflow_no_block_stays_live(live, bare):
    target = bare()
    recording = live.record(target, "--buffer-size", "16k")
    target.ask("hold 3 111")
    ask_with_the_recorder_stopped(recording, target, "hold_then_release 300000 64")
    trace = recording.stop()
    assert trace.json("stat")["losses"]["unplaced_frees"] > 0
    assert {row["state"] for row in trace.allocations()} == {"unknown"}
