"""What capture tells the judge besides lifetimes: the sizes of older blocks, and the cyclic collector's frees."""

import os
import platform
import sys

import pytest
from building import tool
from conftest import other_python
from harness import TARGETS, TESTS, Started

from tracer.analysis.leaks.leak import OBJECT_BYTES
from tracer.analysis.replay.view import View
from tracer.store.reader import Trace


def column(trace, table, name):
    with Trace(str(trace.path)) as opened:
        return [value for rows in View(opened).rows(table) for value in rows[name].tolist()]


def start_program(live, name):
    command = [sys.executable, "-m", "corpus", name, 1, live.folder / "leaked"]
    return live.ready(live.keep(Started(command, cwd=TESTS)))


def test_with_no_census_a_freed_older_block_has_its_size_from_mallocs_header(live, bare):
    target, sizes = bare(), [100, 4096, 70_001, 1 << 20, 50_000_123]
    target.ask("own " + " ".join(map(str, sizes)))
    recording = live.record(target, "--no-census")
    target.ask("drop_with_and_without_cycles")
    target.ask("disown")
    found = sorted(column(recording.stop(), "older_frees", "bytes"))
    # Some of PyTorch's builds for arm64 have an allocator of their own, which writes no header.
    if platform.machine() == "aarch64" and not any(found):
        assert found == [0] * len(sizes)
    else:
        assert found == [pytest.approx(size, abs=128 if size < 1 << 17 else 4224) for size in sizes]


@pytest.mark.parametrize("version", ["3.10", "3.11", "3.12", "3.13", "3.14"])
def test_only_the_frees_of_the_cyclic_collector_are_marked(live, bare, version):
    trace, _ = live.trace(bare(python=other_python(version)), "drop_with_and_without_cycles")
    assert len(trace.of_size(5001)) == len(trace.of_size(5002)) == 3
    assert column(trace, "collected_frees", "time_ns") == sorted(row["free_ns"] for row in trace.of_size(5002))


def test_kept_scalars_get_their_line_and_cost_what_the_process_grows_by(live):
    trace = live.record(start_program(live, "losses_kept"), "-d", 6).finish()
    report = trace.json("leaks", "--min-growth", "200k")
    (site,) = report["sites"]
    assert "errors.mean()" in site["source"]
    grown = sum(report["growth"][part] for part in ("tensors", "heap_in_use", "heap_free"))
    assert grown / site["live_blocks"] == pytest.approx(OBJECT_BYTES, rel=0.25)
    assert "no tensors" not in trace.text("leaks", "--min-growth", "200k")


def test_a_leak_beside_a_full_cache_of_mixed_sizes_is_alone_in_the_list(live):
    trace = live.record(start_program(live, "leak_beside_an_lru"), "-d", 4, "--no-census").finish()
    (site,) = trace.json("leaks")["sites"]
    assert "CULPRIT" in site["source"]


def test_a_leak_is_found_although_the_recording_stops_while_python_shuts_down(live, tmp_path):
    (job := tmp_path / "job.py").write_text(
        "import os, sys, time, torch\n"
        "class Last:\n"
        "    def __del__(self, write=os.write, sleep=time.sleep):\n"
        "        self.kept.clear(); write(1, b'EXITING\\n'); sleep(100)\n"
        "last = Last(); last.kept = []\n"
        "print('READY', flush=True); input()\n"
        "for _ in range(100):\n"
        "    last.kept.append(torch.ones(1 << 18)); time.sleep(0.02)\n"
    )
    recording = live.record(target := live.start(job))
    target.tell()
    target.out.until("EXITING")
    (site,) = recording.stop().json("leaks")["sites"]
    assert (site["line"], site["kind"]) == (8, "never_freed")


def record_steps(live, statement, **options):
    (job := live.folder / "job.py").write_text(
        "import mmap, time, torch\n"
        "torch.set_num_threads(1); kept = []\n"
        "print('READY', flush=True); input()\n"
        "for _ in range(150):\n"
        f"    torch.ones(1 << 18); {statement}; time.sleep(0.02)\n"
        "print('ANSWER null', flush=True); input()\n"
    )
    return live.trace(live.start(job, **options), "go")[0]


def test_memory_that_a_separate_tensor_allocator_keeps_is_not_called_a_heap_leak(live, tmp_path):
    tool("gcc", "-O2", "-shared", "-fPIC", TARGETS / "tensor_heap.c", "-o", tmp_path / "heap.so")
    trace = record_steps(live, "pass", env=os.environ | {"LD_PRELOAD": str(tmp_path / "heap.so")})
    # A PyTorch that is built with mimalloc never calls the preloaded library, so nothing grows.
    grew = trace.json("leaks")["growth"]["heap_in_use"] > 100 << 20
    assert grew or platform.machine() == "aarch64"
    assert trace.json("leaks")["answer"] == ("undecided" if grew else "no_leak")
    assert "do not come from glibc's malloc" in trace.text("leaks")
    assert "--heap" not in trace.text("leaks")


def test_shared_memory_that_no_probe_sees_counts_in_the_verdict(live):
    report = record_steps(live, "kept.append(mmap.mmap(-1, 1 << 20)); kept[-1].write(bytes(1 << 20))").json("leaks")
    assert (report["answer"], report["sites"]) == ("leak", [])
    assert "pinned or other shared memory" in report["evidence"]
    for growth in (report["growth_within"]["untraced_shared"], report["growth"]["total"]):
        assert growth == pytest.approx(150 << 20, rel=0.2)
