"""The answer, the list and the gates of `leaks` and `peak`, on simulated programs."""

import itertools
import random

import numpy as np
import pytest
from harness import Reports
from jobs import Block, Job, answer, call, frame, printed, rows
from simulated import KIB, MIB, SECONDS, cache, judged, kept, loop, queue, rate_of, rounds, times, write
from synthetic import from_lifetimes, write_trace

from tracer.model.codes import Gauge
from tracer.model.definitions import Stack

SEEDS = range(6)


def mixed_sizes(chance):
    return lambda: int(chance.lognormvariate(11, 1.2)) + 1


HEALTHY = {
    "epochs": lambda c: rounds(c, itertools.repeat(c.uniform(1, 13)), 0.05, 256 * KIB),
    "rounds of any length": lambda c: rounds(c, iter(lambda: c.uniform(0.5, 6), 0), 0.05, 256 * KIB),
    "a full cache": lambda c: cache(c, c.randint(20, 1500), 0.02, mixed_sizes(c)),
    "a cache of a few large entries": lambda c: cache(c, 20, c.uniform(0.3, 2), lambda: c.randint(1, 20) * MIB),
    "a cache that evicts at random": lambda c: cache(c, c.randint(20, 1500), 0.02, mixed_sizes(c), "random"),
    "a queue": lambda c: queue(c, c.uniform(0.5, 0.8), 0.05, mixed_sizes(c)),
    "lives with a long tail": lambda c: [(t, t + c.lognormvariate(-2, 1.5), MIB, 1) for t in times(c, 0.05, -30)],
    "steps as long as a slice": lambda c: loop(c, SECONDS / 120 * c.uniform(0.995, 1.005), 1),
}


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("name", HEALTHY)
def test_a_healthy_program_has_no_leak_and_passes_the_gate(tmp_path, name, seed):
    chance = random.Random(seed)
    report = judged(tmp_path / "t", HEALTHY[name](chance) + loop(chance), "--fail-over", "1M", knows_sizes=seed % 3 > 0)
    assert (report["answer"], report["sites"]) == ("no_leak", [])


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("name", [*HEALTHY, "a cache of its own size"])
def test_a_leak_beside_healthy_memory_is_listed_alone_and_at_its_rate(tmp_path, name, seed):
    chance = random.Random(seed)
    other = HEALTHY.get(name, lambda c: cache(c, 3000, 0.04, lambda: 64 * KIB, per_step=c.randint(2, 8)))(chance)
    leaked = kept(times(chance, 0.04, regular=True), 64 * KIB)
    (site,) = judged(tmp_path / "t", other + leaked + loop(chance))["sites"]
    assert (site["line"], site["bytes_per_second"]) == (2, pytest.approx(rate_of(leaked), rel=0.05))


@pytest.mark.parametrize("seed", SEEDS)
def test_what_stays_behind_from_rounds_is_a_leak_at_its_own_rate(tmp_path, seed):
    chance = random.Random(seed)
    blocks = rounds(chance, itertools.repeat(chance.uniform(0.5, 4)), 0.01, 256 * KIB, kept_share=0.3)
    (site,) = judged(tmp_path / "t", blocks + loop(chance))["sites"]
    assert (site["kind"], site["bytes_per_second"]) == ("never_freed", pytest.approx(rate_of(blocks), rel=0.15))


@pytest.mark.parametrize("seed", range(30))
def test_a_rare_and_irregular_leak_never_gets_an_all_clear(tmp_path, seed):
    chance = random.Random(seed)
    leaked = kept(times(chance, 2), lambda: chance.randint(8, 40) * MIB)
    report = judged(tmp_path / "t", leaked + loop(chance))
    (site,) = report["sites"] or report["suspects"]
    assert (site["line"], report["answer"]) == (2, "leak" if report["sites"] else "undecided")
    if not report["sites"]:
        assert report["record_seconds"] > SECONDS


def test_an_idle_server_has_not_levelled_off_and_a_busy_one_has(tmp_path):
    chance, leaked = random.Random(0), kept(np.arange(0.1, 9, 0.1), MIB)
    busy, heartbeat = loop(chance, 0.1), [(time, time + 0.01, 8, 3) for time in np.arange(0.1, SECONDS, 2)]
    report = judged(tmp_path / "t", leaked + heartbeat + [each for each in busy if each[0] < 9])
    (site,) = report["sites"]
    assert (report["answer"], site["bytes_per_second"]) == ("leak", pytest.approx(10 * MIB, rel=0.05))
    report = judged(tmp_path / "t", leaked + busy, "--fail-over", "0")
    assert (report["answer"], [each["kind"] for each in report["sites"]]) == ("no_leak", ["levelled_off"])
    assert "levelled off" in report["evidence"]


def test_one_kept_block_is_a_warm_up_on_its_lines_first_run_and_undecided_later(tmp_path):
    def answer_if_kept_at(milliseconds):
        blocks = [Block(at, at + 1, MIB, 0) for at in range(400, 1000, 100)] + [Block(milliseconds, None, 10 * MIB, 1)]
        job = Job(blocks + [Block(at, at + 1, 8, 3) for at in range(1, 1000, 5)], length=1000, chunk=100)
        job.definitions.stacks[2] = Stack((0, 1))
        return answer("leaks", [job.write(tmp_path / "t")])["answer"]

    assert (answer_if_kept_at(401), answer_if_kept_at(601)) == ("no_leak", "undecided")


def test_a_cache_that_fills_ever_more_slowly_is_undecided(tmp_path):
    chance = random.Random(0)
    report = judged(tmp_path / "t", kept([chance.expovariate(1 / 4) for _ in range(1000)], MIB) + loop(chance))
    assert (report["answer"], report["sites"]) == ("undecided", [])
    assert "as a cache does while it fills" in report["evidence"]


def test_a_cache_that_another_line_filled_during_the_recording_is_full(tmp_path):
    chance = random.Random(0)
    blocks = cache(chance, 1000, 0.02, mixed_sizes(chance))
    blocks = [(0.01, died, size, 3) if born < 0 else (born, died, size, 1) for born, died, size, _ in blocks]
    assert judged(tmp_path / "t", [each for each in blocks if (each[1] or 1) > 0.01])["answer"] == "no_leak"


def test_a_full_queue_on_a_gpu_is_no_leak_although_its_allocator_rounds_sizes_up(tmp_path):
    blocks = [Block(None, at + 1, 84_672, device=1) for at in range(5, 1000, 5)]
    blocks += [Block(at, None, 84_992, device=1) for at in range(5, 1000, 5)]
    assert answer("leaks", [Job(blocks, length=1000, chunk=100).write(tmp_path / "t")])["answer"] == "no_leak"


def test_the_listed_rates_do_not_exceed_the_growth_of_the_whole(tmp_path):
    moments = times(random.Random(0), 0.05, regular=True)
    consumed = [(-1, time, 3 * MIB // 10, 1) for time in moments]
    report = judged(tmp_path / "t", kept(moments, MIB) + consumed)
    assert report["sites"][0]["bytes_per_second"] == pytest.approx(20 * 0.7 * MIB, rel=0.05)
    report = judged(tmp_path / "t", kept(moments, MIB // 5) + consumed)
    assert (report["answer"], report["sites"]) == ("undecided", [])


def test_a_leak_that_cannot_be_told_from_the_cache_beside_it_names_both(tmp_path):
    chance = random.Random(0)
    blocks = cache(chance, 3000, 0.04, lambda: 64 * KIB) + kept(times(chance, 0.04, regular=True), 64 * KIB)
    (site,) = judged(tmp_path / "t", blocks)["sites"]
    assert (site["line"], site["alternative"]["line"]) == (2, 1)


def test_only_the_cyclic_collector_frees_late(tmp_path):
    blocks = rounds(random.Random(0), itertools.repeat(3), 0.05, MIB)
    assert judged(tmp_path / "t", blocks)["sites"] == []
    (site,) = judged(tmp_path / "t", blocks, collected=[1])["sites"]
    assert (site["kind"], site["burst_bytes"]) == ("freed_late", pytest.approx(60 * MIB, abs=MIB))
    assert site["bytes_per_second"] == pytest.approx(20 * MIB, rel=0.05)


def test_a_trickle_is_undecided_with_the_time_that_it_needs(tmp_path):
    report = judged(tmp_path / "t", kept(np.arange(0.1, SECONDS, 0.1), 400))
    assert (report["answer"], report["sites"], report["suspects"][0]["line"]) == ("undecided", [], 2)
    assert MIB / 10_000 < report["record_seconds"] < 2 * MIB / 10_000


@pytest.mark.parametrize(("seconds", "has_rate"), [(0.003, False), (3, True)])
def test_a_burst_has_a_size_and_a_time_in_place_of_a_rate(tmp_path, seconds, has_rate):
    events = from_lifetimes([(seconds * step / 30, None, 2 * MIB, 1) for step in range(1, 31)])
    shown = Reports(write_trace(tmp_path / "trace", events)).text("leaks")
    assert "Leak: 1 line keeps" in shown
    assert ("iB/s" in shown, "from one burst of" in shown) == (has_rate, not has_rate)


@pytest.fixture
def two_callers(tmp_path):
    """Line 1 leaks 200 MiB under `train` and 100 MiB under `export`, and has a steady 1000 MiB under `load`."""
    blocks = [Block(1, None, 1000 * MIB, 2), *(Block(at, at + 1, 8, 3) for at in range(1, 1000, 5))]
    blocks += [Block(at, None, size * MIB, site) for at in range(5, 1000, 10) for site, size in ((0, 2), (1, 1))]
    job = Job(blocks, length=1000, chunk=100)
    for number, name in enumerate(("train", "export", "load", "serve")):
        job.definitions.frames.append(frame(10 + number, name=name))
        job.definitions.stacks[number + 1] = Stack((0, len(job.definitions.frames) - 1))
    job.tables["gauges"] = rows("gauges", read_ns=job.edges[1:], value=1 << 30, process=1, gauge=Gauge.ANONYMOUS)
    return job.write(tmp_path / "t")


def status(*arguments):
    return call(*arguments).exit_code


def test_the_gate_counts_growth_and_not_a_lines_steady_bytes(two_callers):
    assert [status("leaks", "-i", two_callers, "--fail-over", size) for size in ("290M", "310M")] == [3, 0]
    assert "comes through /job/train.py:11 in export" in printed("leaks", "-i", two_callers)


@pytest.mark.parametrize(("function", "leaked"), [("train", 200), ("export", 100)])
def test_within_looks_at_every_stack(two_callers, function, leaked):
    gate = ("leaks", "-i", two_callers, "--within", function, "--fail-over")
    assert [status(*gate, f"{size}M") for size in (leaked - 5, leaked + 5)] == [3, 0]


def test_a_filter_that_hides_the_leak_or_matches_nothing_says_so(two_callers):
    for options in (["--within", "serve"], ["--device", "cuda"], ["--tid", "7"]):
        words = printed("leaks", "-i", two_callers, *options)
        assert "Outside the filters, /job/train.py:1 in step leaks" in words
        assert "warm-up" not in words
    assert "Undecided: nothing matches the filters." in printed("leaks", "-i", two_callers, "--tid", "7")
    assert "--pid 7 matches no process" in printed("report", "-i", two_callers, "--pid", "7")
    assert "Nothing matches the filters." in printed("peak", "-i", two_callers, "--device", "cuda")


def test_the_peak_gate_fails_over_its_size_and_passes_only_what_it_could_see(tmp_path):
    path = Job([Block(None, None, 10 * MIB), Block(5, 6, 30 * MIB)]).write(tmp_path / "t")
    assert [status("peak", "-i", path, "--fail-over", size) for size in ("39M", "40M")] == [3, 0]
    assert "cpu peaked at 40.0 MiB, which is over 39.0 MiB" in call("peak", "-i", path, "--fail-over", "39M").stderr
    assert "matches" in call("peak", "-i", path, "--fail-over", "1G", "--device", "cuda").exception.cause
    path = write(tmp_path / "u", loop(random.Random(0)))
    assert "before the recording" in call("peak", "-i", path, "--fail-over", "1G").exception.cause


def with_readings(path, blocks, **parts):
    """Returns the output of `leaks`. `in_use` and `free` map a share of the recording to MiB of the heap."""
    job = Job([*blocks, *(Block(at, at + 1, MIB, 3) for at in range(5, 3000, 10))], length=3000, chunk=100)
    shares = np.linspace(0, 1, len(job.edges) - 1)
    in_use, free = (MIB * np.vectorize(parts.get(name, lambda _: 0))(shares) for name in ("in_use", "free"))
    values = {Gauge.ANONYMOUS: (300 * MIB) + in_use + free, Gauge.HEAP_FREE: free}
    tables = [rows("gauges", read_ns=job.edges[1:], value=each, process=1, gauge=name) for name, each in values.items()]
    job.tables["gauges"] = np.concatenate(tables).astype(tables[0].dtype)
    return printed("leaks", "-i", job.write(path))


def test_advice_on_the_heap_needs_evidence(tmp_path):
    growing = with_readings(tmp_path / "t", [], in_use=lambda at: 100 * at)
    assert "Leak: the heap in use grew" in growing and "record --heap" in growing
    levelled_off = with_readings(tmp_path / "t", [], in_use=lambda at: 100 * min(at, 0.2))
    assert "No leak" in levelled_off and "record --heap" not in levelled_off
    only_free = with_readings(tmp_path / "t", [], free=lambda at: 100 * at)
    assert "No leak" in only_free and "jemalloc" not in only_free
    small = [Block(at, None, 512) for at in range(7, 3000, 20)]
    assert "jemalloc" in with_readings(tmp_path / "t", small, free=lambda at: 100 * at)


def test_kept_shared_memory_is_not_blamed_on_workers_where_there_are_none(tmp_path):
    job = Job([Block(at, None, MIB, share=at) for at in range(5, 3000, 10)], length=3000, chunk=100)
    job.tables["gauges"] = rows("gauges", read_ns=job.edges[1:], value=MIB, process=1, gauge=Gauge.ANONYMOUS)
    words = printed("leaks", "-i", job.write(tmp_path / "t"))
    assert "shared memory" in words
    assert "DataLoader" not in words
    job.definitions.processes[1].role = "worker"
    assert "DataLoader" in printed("leaks", "-i", job.write(tmp_path / "u"))
