import os
import pty
import pwd
import shutil
import signal
import stat
import subprocess
import sys
import time
from pathlib import Path

import pytest
from harness import COMMAND, TARGETS, TIMEOUT, Reports, Started, assert_refused, children_of, run

NOBODY = pwd.getpwnam("nobody")
AS_IF_BY_SUDO = {"SUDO_UID": str(NOBODY.pw_uid), "SUDO_GID": str(NOBODY.pw_gid)}


def rename(folder):
    folder.rename(folder.with_name("elsewhere"))


def tensorsnoop_after(setup):
    """Returns a command line that runs the Python code in `setup`, and then tensorsnoop in the same process."""
    return [sys.executable, "-c", f"import tracer.cli.commands.record, tracer.cli.main as cli\n{setup}\ncli.main()"]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_ends_the_recording_cleanly_and_leaves_the_target(live, bare, number):
    target = bare()
    recording = live.record(target)
    target.ask("hold 5 100")
    recording.popen.send_signal(number)
    totals = recording.finish().json("stat")
    assert (totals["allocations"], totals["complete"]) == (5, True)
    assert target.ask("allocate 1")


@pytest.mark.parametrize(("code", "status"), [("raise SystemExit(42)", 42), ("os.kill(os.getpid(), 9)", 137)])
def test_a_commands_status_is_passed_on_and_its_first_tensor_seen(live, code, status):
    recording = live.launch("--", sys.executable, "-c", f"import os, torch; x = torch.ones(1234); {code}")
    assert recording.wait() == status
    assert len(recording.trace.of_size(4 * 1234)) == 1
    assert "gap:" in recording.err.rest()


def test_the_recorder_is_the_oom_killers_first_choice_and_its_command_is_not(live, c10_shim):
    def scores(pids):
        return sorted(int(Path(f"/proc/{pid}/oom_score_adj").read_text()) for pid in pids)

    command = [sys.executable, TARGETS / "bare.py", c10_shim]
    recording = live.launch("--", *command, prefix=["choom", "-n", "900", "--"]).attached()
    job, *helpers = scores(children_of(recording.pid))
    assert job == 900
    assert {*helpers, *scores([recording.pid])} == {1000}


def test_a_command_outlives_the_duration(live, c10_shim):
    recording = live.launch("-d", "0.2", "--", sys.executable, TARGETS / "bare.py", c10_shim)
    recording.err.until("tensorsnoop: wrote")
    assert recording.ask("allocate 1")
    recording.popen.stdin.close()
    assert recording.wait() == 0


def test_under_sudo_the_command_runs_as_the_caller_in_the_environment_given(live):
    environment = {"PATH": os.environ["PATH"], **AS_IF_BY_SUDO}
    recording = live.launch("--", "sh", "-c", "id -u; id -g; env; exit 5", env=environment, cwd="/")
    assert recording.wait() == 5
    user, group, *variables = recording.out.rest().split("\n")
    assert (int(user), int(group)) == (NOBODY.pw_uid, NOBODY.pw_gid)
    assert {line.partition("=")[0] for line in variables} <= {*environment, "HOME", "USER", "LOGNAME", "PWD"}
    assert "exited without loading PyTorch" in recording.err.rest()


def test_the_trace_is_private_to_the_caller_and_the_older_one_is_kept(live, bare, tmp_path):
    (tmp_path / "0.data").write_text("older")
    path = live.record(bare(), env=os.environ | AS_IF_BY_SUDO).stop().path
    assert (path.stat().st_uid, stat.S_IMODE(path.stat().st_mode)) == (NOBODY.pw_uid, 0o600)
    assert (tmp_path / "0.data.old").read_text() == "older"
    assert sorted(os.listdir(tmp_path)) == ["0.data", "0.data.old"]


def test_a_command_that_succeeds_does_not_hide_a_recording_that_failed(live):
    recording = live.launch("--", "true")
    assert recording.wait() == 1
    assert recording.err.rest().endswith("the recording failed (see above); the command exited with status 0")


def test_a_trace_that_is_deleted_meanwhile_is_written_again(live, bare):
    target = bare()
    recording = live.record(target)
    target.ask("hold 2 100")
    recording.trace.path.unlink()
    target.ask("hold 3 100")
    totals = recording.stop().json("stat")
    assert (totals["allocations"], totals["complete"]) == (5, True)
    assert "was deleted meanwhile" in recording.err.rest()


@pytest.mark.parametrize(("change", "status", "words"), [(shutil.rmtree, 1, "was deleted"), (rename, 0, "was renamed")])
def test_a_trace_whose_folder_was_deleted_or_renamed_is_not_reported_as_written(
    live, bare, tmp_path, change, status, words
):
    live.folder = tmp_path / "traces"
    live.folder.mkdir()
    recording = live.record(bare())
    change(live.folder)
    recording.popen.send_signal(signal.SIGINT)
    assert recording.wait() == status
    assert words in recording.err.rest()
    assert "wrote" not in recording.err.rest()


def test_a_process_that_has_not_imported_torch_is_waited_for(live):
    code = "print('READY', flush=True); input(); import torch; x = torch.ones(4321)"
    target = live.ready(live.keep(Started([sys.executable, "-c", code])))
    recording = live.launch("-p", target.pid)
    recording.err.until("tensorsnoop: waiting")
    target.tell()
    trace = recording.finish()
    assert len(trace.of_size(4 * 4321)) == 1
    assert "# gap: 1 process" in trace.text("stat")


def test_a_trace_opens_while_it_is_written_and_after_its_recorder_is_killed(live, bare):
    target = bare()
    recording = live.record(target)
    target.ask("hold 7 100")
    deadline = time.monotonic() + 60
    while recording.trace.json("stat")["allocations"] != 7:
        assert time.monotonic() < deadline
    recording.kill()
    assert len(recording.trace.allocations()) == 7
    assert "recorder was killed" in recording.trace.text("report")


def test_max_size_keeps_the_newest_events_and_all_live_blocks(live, bare):
    target = bare()
    recording = live.record(target, "--max-size", "128k")
    target.ask("allocate 111")
    target.ask("churn 64 200000")
    target.ask("churn 222 1")
    trace = recording.stop()
    rows = trace.allocations()
    assert 32 << 10 < trace.path.stat().st_size <= 128 << 10
    assert len(rows) < 100_000
    assert [(row["bytes"], row["state"]) for row in (rows[0], rows[-1])] == [(111, "live"), (222, "freed")]
    assert rows[0]["stack"]


def test_a_full_disk_ends_the_recording_and_leaves_a_readable_trace(live, bare, tmp_path):
    target = bare()
    (disk := tmp_path / "disk").mkdir()
    script = 'mount -t tmpfs -o size=64k none "$1" && "$2" record -p $3 -o "$1/t"; s=$?; cp "$1/t" "$1/.."; exit $s'
    recording = live.keep(Started(["unshare", "-m", "sh", "-c", script, "-", disk, *COMMAND, target.pid]))
    recording.err.until("tensorsnoop: attached")
    deadline = time.monotonic() + TIMEOUT
    while recording.popen.poll() is None:
        assert time.monotonic() < deadline
        target.ask("churn 64 100")
        time.sleep(0.01)
    assert recording.wait() == 1
    assert "No space left on device" in recording.err.rest()
    assert Reports(tmp_path / "t").json("stat")["allocations"] > 0


def test_a_terminal_gets_a_status_line(live, bare, tmp_path):
    ours, theirs = pty.openpty()
    subprocess.run([*COMMAND, "record", "-p", str(bare().pid), "-d", "1.2"], cwd=tmp_path, stderr=theirs, check=True)
    assert b"\r\x1b[Krecording 1 process: " in os.read(ours, 10_000)


def test_what_cannot_be_recorded_gets_one_message_and_the_older_trace_stays(live, bare, tmp_path):
    (tmp_path / "tensorsnoop.data").write_text("precious")
    (tmp_path / "link").symlink_to(tmp_path / "tensorsnoop.data")
    pid, sleeper = bare().pid, live.keep(Started(["sleep", "100"])).pid
    python = live.keep(Started([sys.executable, "-c", "input()"])).pid

    def refused(words, *arguments, status=1, **options):
        assert_refused(run("record", *arguments, cwd=tmp_path, **options), *words, status=status)

    refused(["either -p"], "-p", pid, "true", status=2)
    refused(["not a time"], "-p", pid, "-d", "soon", status=2)
    refused(["no process 4999999"], "-p", 4999999)
    refused(["not a PyTorch process"], "-p", sleeper)
    refused(["PyTorch", "--wait"], "-p", python, "--wait", "0.2")
    refused(["cannot run no-such-program"], "--", "no-such-program")
    refused(["cannot write", "No such file"], "-p", pid, "-o", "missing/trace")
    refused(["cannot write"], "-p", pid, "-o", "/proc/trace")
    refused(["not a regular file"], "-p", pid, "-o", tmp_path)
    refused(["symbolic link"], "-p", pid, "-o", "link")
    refused(
        ["bcc is not installed", "python3-bpfcc"],
        "-p",
        pid,
        env=os.environ | {"TENSORSNOOP_BCC": str(tmp_path)},
    )
    refused(["root", "sudo"], "-p", pid, command=tensorsnoop_after("import os; os.setuid(65534)"))
    refused(["refuses BPF"], "-p", pid, command=["setpriv", "--bounding-set=-bpf,-sys_admin", *COMMAND])
    assert (tmp_path / "tensorsnoop.data").read_text() == "precious"
    assert sorted(os.listdir(tmp_path)) == ["link", "tensorsnoop.data"]


def test_doctor_describes_a_target_and_fails_on_a_process_without_pytorch(live):
    result = run("doctor", "-p", live.start("steps.py", "errors").pid)
    assert result.returncode == 0
    assert {line.split()[0] for line in result.stdout.splitlines() if line} == {"ok", "available"}
    assert "libtorch_cpu.so" in result.stdout
    result = run("doctor", "-p", live.keep(Started(["sleep", "100"])).pid)
    assert result.returncode == 1
    assert "not a PyTorch process" in result.stdout
