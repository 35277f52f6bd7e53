"""Targets and tracers in namespaces of their own, and a tracer with few privileges."""

import os
import shutil
import signal
import sys

import pytest
from harness import COMMAND, TARGETS, Started, assert_refused, children_of, names, python_frames, run, with_only

CONTAINER = ["unshare", "--pid", "--fork", "--mount", "--mount-proc", "--kill-child"]
LEAST = ["bpf", "perfmon", "sys_ptrace", "dac_read_search"]


def test_a_target_on_overlayfs_in_its_own_namespaces_whose_libraries_have_gone(live, c10_shim, torch_folder, tmp_path):
    for name in ("layers", "app"):
        (tmp_path / name).mkdir()
    setup = f"""set -e; cd {tmp_path}; mount -t tmpfs none layers; cd layers; mkdir lower upper work
        cp {torch_folder}/lib/libc10.so {c10_shim} {TARGETS}/bare.py {TARGETS}/protocol.py lower
        mount -t overlay none -o lowerdir=lower,upperdir=upper,workdir=work ../app; cd ../app
        LD_PRELOAD=$PWD/libc10.so exec {sys.executable} $PWD/bare.py $PWD/libshim.so"""
    container = live.ready(live.keep(Started([*CONTAINER, "sh", "-c", setup])))
    (pid,) = children_of(container.pid)
    inside = f"/proc/{pid}/root{tmp_path}/app"
    assert os.listdir(tmp_path / "app") == []
    os.unlink(f"{inside}/libc10.so")
    os.unlink(f"{inside}/libshim.so")
    shutil.copy("/bin/true", f"{inside}/libshim.so")

    recording = live.launch("-p", pid).attached()
    container.ask("hold 2 501")
    inner_child = container.ask("fork 502")
    container.ask(f"wait_for {inner_child}")
    trace = recording.stop()
    row, _ = trace.of_size(501)
    assert (row["pid"], row["tid"], python_frames(row)[-1][0]) == (pid, pid, f"{tmp_path}/app/bare.py")
    assert "allocate" in names(row)
    assert not row["stack_cut"]
    assert {each["pid"] for each in trace.of_size(502)} - {pid, inner_child}
    assert "return [allocate(size) for" in trace.text("peak")


def test_a_tracer_in_a_pid_namespace_tells_apart_processes_that_had_one_pid(live, c10_shim):
    recording = live.launch("--", sys.executable, TARGETS / "bare.py", c10_shim, prefix=CONTAINER).attached()
    live.ready(recording)
    assert [recording.ask(f"fork_as 500 {size}") for size in (601, 602)] == [500, 500]
    recording.popen.stdin.close()
    trace = recording.finish()
    assert {(row["pid"], row["tid"], row["bytes"]) for row in trace.allocations()} == {(500, 500, 601), (500, 500, 602)}
    assert [each["status"] for each in trace.json("stat")["processes"] if each["pid"] == 500] == [7, 7]


def test_four_capabilities_are_enough_for_any_user(live, bare, open_folder):
    target, live.folder = bare(), open_folder
    target.ask("make_older_tensor")
    recording = live.record(
        target,
        "--budget",
        "50%",
        prefix=with_only(LEAST),
        env=os.environ | {"TENSORSNOOP_CACHE_DIR": str(open_folder / "cache")},
    )
    target.ask("hold 1 701")
    recording.popen.send_signal(signal.SIGINT)
    (row,) = recording.finish().of_size(701)
    assert {"allocate", "hold"} <= set(names(row))
    assert "4.0 KiB on cpu" in run("census", "-p", target.pid, command=[*with_only(LEAST), *COMMAND]).stdout


@pytest.mark.parametrize("missing", ["bpf", "sys_ptrace"])
def test_without_an_essential_capability_there_is_one_message(live, bare, open_folder, missing):
    command = [*with_only([name for name in LEAST if name != missing]), *COMMAND]
    assert_refused(run("record", "-p", bare().pid, "-d", 1, "-o", open_folder / "trace", command=command))


def test_perf_event_uprobes_need_one_capability_more(live, bare, open_folder):
    target, live.folder = bare(), open_folder
    env = os.environ | {"TENSORSNOOP_CACHE_DIR": str(open_folder / "cache"), "TENSORSNOOP_UPROBES": "perf-event"}
    refused = live.launch("-p", target.pid, "-d", 1, prefix=with_only(LEAST), env=env)
    assert refused.wait() != 0
    assert "CAP_SYS_ADMIN" in refused.err.rest()
    recording = live.record(target, prefix=with_only([*LEAST, "sys_admin"]), env=env)
    target.ask("hold 1 701")
    assert len(recording.stop().of_size(701)) == 1


def test_links_in_a_container_do_not_lead_to_the_hosts_files(live, c10_shim, tmp_path):
    """The job's path has a symbolic link, whose target is one folder on the host and another in the container."""
    for name, comment in (("volume", "the host's"), ("containers", "the container's")):
        (tmp_path / name).mkdir()
        (tmp_path / name / "bare.py").write_text((TARGETS / "bare.py").read_text().replace("LEAK", comment))
        shutil.copy(TARGETS / "protocol.py", tmp_path / name)
    (tmp_path / "app").symlink_to(tmp_path / "volume")
    setup = f"cd {tmp_path}; mount --bind containers volume; exec {sys.executable} $PWD/app/bare.py {c10_shim}"
    target = live.ready(live.keep(Started(["unshare", "--mount", "sh", "-c", setup])))
    assert "# the container's" in live.trace(target, "leak 1")[0].text("peak")
