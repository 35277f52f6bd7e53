"""`stacks` on real processes. The oracles are the interpreter itself, py-spy and PyTorch's dump of its collectives."""

import json
import os
import pickle
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from conftest import other_python
from corpus import examining, timing
from harness import AS_NOBODY, CASES, COMMAND, TARGETS, Started, children_of, eventually, marked_line, output_of, run

COLLECTIVES = TARGETS / "collectives.py"


def stacks(pid, *options):
    return json.loads(output_of("stacks", "--json", "-p", pid, *options))


def threads_of(report):
    return {thread["tid"]: thread for process in report["processes"] for thread in process["threads"]}


def places(thread):
    return [[each["file"], each["line"], each["name"]] for each in thread["stack"] if each["language"] == "python"]


@pytest.mark.parametrize("version", ["3.10", "3.11", "3.12", "3.13", "3.14"])
def test_every_thread_has_the_interpreters_own_frames_and_its_wait(live, version):
    target = live.start("waiting.py", python=other_python(version))
    witnessed, report = target.ask("witness"), stacks(target.pid, "--native")
    threads = threads_of(report)
    assert {name: places(threads[tid]) for name, (tid, _) in witnessed.items()} == {
        name: frames for name, (_, frames) in witnessed.items()
    }
    waits = {name: threads[tid]["waits_for"] for name, (tid, _) in witnessed.items()}
    assert waits == {"sleep": "sleep", "lock": "lock", "io": "io", "select": "io"}
    assert "read" in threads[witnessed["io"][0]]["stack"][0]["name"]
    assert report["findings"] == []

    holder, waiter = target.ask("contend")

    def threads_once_contending():
        now = threads_of(stacks(target.pid))
        return now if now[waiter]["waits_for"] == "gil" else None

    threads = eventually(threads_once_contending)
    assert [tid for tid, thread in threads.items() if thread["has_gil"]] == [holder]
    assert (threads[holder]["waits_for"], threads[holder]["stack"][0]["name"]) == (None, "spin")


def test_a_user_needs_no_root_and_the_target_is_never_woken(live):
    target = live.ready(live.keep(Started([*AS_NOBODY, sys.executable, TARGETS / "waiting.py"])))
    witnessed = target.ask("witness")

    def slices():
        return [Path(f"/proc/{target.pid}/task/{tid}/schedstat").read_text() for tid, _ in witnessed.values()]

    before = slices()
    result = run("stacks", "--json", "--native", "-p", target.pid, command=[*AS_NOBODY, *COMMAND])
    threads = threads_of(json.loads(result.stdout))
    assert all(places(threads[tid]) == frames for tid, frames in witnessed.values())
    assert slices() == before


def test_threads_in_another_pid_namespace_have_their_python_frames(live):
    command = ["unshare", "--pid", "--fork", "--kill-child", sys.executable, TARGETS / "waiting.py"]
    target = live.ready(live.keep(Started(command)))
    witnessed = target.ask("witness")
    found = list(map(places, threads_of(stacks(target.pid)).values()))
    assert all(frames in found for _, frames in witnessed.values())


def test_a_stopped_process_is_said_to_be_so(live):
    target = live.start("waiting.py")
    target.popen.send_signal(signal.SIGSTOP)
    (finding,) = eventually(lambda: stacks(target.pid)["findings"])
    assert f"kill -CONT {target.pid}" in finding["advice"]


@pytest.fixture(scope="module")
def late_rank(module_live):
    # The ring of PyTorch's Flight Recorder is made so small that it wraps.
    environment = os.environ | {"TORCH_FR_BUFFER_SIZE": "50"}
    return module_live.start("collectives.py", module_live.folder, 4, 121, "sleeps", env=environment)


def test_the_late_rank_is_named_with_numbers_that_equal_pytorchs_own_dump(late_rank, module_live):
    report = stacks(late_rank.pid)
    finding, ranks = report["findings"][0], {p["rank"]: p for p in report["processes"] if p["role"] == "rank"}
    assert (finding["cause"], finding["rank"], finding["pid"]) == ("hang", 3, ranks[3]["pid"])
    assert (finding["file"], finding["line"]) == (str(COLLECTIVES), marked_line(COLLECTIVES, "# LATE"))
    summary = finding["summary"].replace("tests/targets/", "")
    assert f"at {COLLECTIVES.name}:{marked_line(COLLECTIVES, '# WAITS')}" in summary
    assert [ranks[rank]["threads"][0]["waits_for"] for rank in range(4)] == ["collective"] * 3 + ["sleep"]
    dumps = {int(path.stem): pickle.loads(path.read_bytes()) for path in module_live.folder.glob("*.pickle")}
    # An older PyTorch has no Flight Recorder for gloo.
    if not any(dumps.values()):
        assert "from the stacks alone" in finding["evidence"][0]
        return
    assert finding["summary"].startswith("ranks 0-2 wait in all_reduce #121 at")
    assert "rank 3 has issued 120" in finding["summary"]
    for rank, entries in dumps.items():
        ours = [(c["number"], c["name"], c["sizes"], c["is_done"]) for c in ranks[rank]["groups"][0]["collectives"]]
        theirs = [
            (e["collective_seq_id"], e["profiling_name"].partition(":")[2], e["input_sizes"][0], e["retired"])
            for e in entries
        ]
        assert ours == theirs[-16:]


def test_python_frames_equal_py_spys_and_like_stacks_are_folded(late_rank):
    threads = threads_of(stacks(late_rank.pid))
    ranks = children_of(late_rank.pid)
    assert len(ranks) == 4
    for pid in ranks:
        command = [Path(sys.executable).with_name("py-spy"), "dump", "--json", "--nonblocking", "--pid", str(pid)]
        (spied,) = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
        # py-spy gives qualified names.
        theirs = [[each["filename"], each["line"], each["name"].rpartition(".")[2]] for each in spied["frames"]]
        assert places(threads[pid]) == theirs
    headings = [line for line in output_of("stacks", "-p", late_rank.pid).splitlines() if line.startswith("# rank")]
    assert headings[0].startswith("# rank 3 ") and headings[1].startswith("# ranks 0-2, 3 threads")


def test_the_output_of_several_hosts_merges_into_the_diagnosis_that_none_has_alone(late_rank, tmp_path):
    pids = children_of(late_rank.pid)
    parts = [stacks(pids[0], "-p", pids[1], "-d", 3.2), stacks(pids[2], "-p", pids[3], "-d", 3.2)]
    assert parts[0]["findings"] == []
    lines = []
    for host, part in zip(("node1", "node2"), parts, strict=True):
        for process in part["processes"]:
            process["host"] = host
        lines += [(at, f"{host}: {line}") for at, line in enumerate(json.dumps(part, indent=1).split("\n"))]
    merged = run("stacks", "--json", "-i", "-", input="\n".join(line for _, line in sorted(lines)))
    (finding,) = json.loads(merged.stdout)["findings"]
    assert (finding["host"], finding["rank"], finding["line"]) == ("node2", 3, marked_line(COLLECTIVES, "# LATE"))


def test_a_rank_that_has_died_is_named(live):
    finding = stacks(live.start("collectives.py", live.folder, 3, 5, "dies").pid)["findings"][0]
    assert (finding["cause"], finding["rank"]) == ("hang", 2)
    assert "rank 2 has died" in finding["summary"] and "exited with status 3" in finding["evidence"][-1]


@pytest.mark.parametrize("name", ["ddp_uneven_batches", "loader_inherits_lock"])
def test_a_reported_hang_has_its_line(live, name):
    target = live.start(path := CASES / f"{name}.py", 600)
    finding = stacks(target.pid)["findings"][0]
    assert (finding["cause"], finding["file"], finding["line"]) == ("hang", str(path), marked_line(path))
    assert finding["pid"] in children_of(target.pid)


@pytest.mark.parametrize("twin", ["", "_healthy"])
@pytest.mark.parametrize("name", ["openmp_in_a_fork", "stages_wait_for_each_other", "worker_reads_a_silent_socket"])
def test_other_hangs_have_their_lines_and_their_twins_have_no_finding(live, name, twin):
    assert timing.programs()[name].cause == "hang"
    findings = examining.findings_in(examining.examine(live.folder, name + twin, 1))
    assert examining.fault_in(name + twin, findings) is None
