"""Where an export goes, and what is refused."""

import json
import os
import resource
import stat

import made_up
import pytest
from harness import assert_refused, run
from made_up import command, export

from tracer.failures import Failure
from tracer.reports.exports.saving import save_file, save_folder


@pytest.fixture
def job(tmp_path):
    return made_up.job(tmp_path / "job.data", ops=False)


def test_an_export_never_replaces_a_trace_by_any_name(job, tmp_path):
    before = job.read_bytes()
    os.link(job, tmp_path / "hard")
    (tmp_path / "soft").symlink_to(job)
    assert_refused(run("export", "-i", job, "-f", "folded", "-o", job), "is a trace")
    for form, name, why in (
        ("csv", "hard", "is a trace"),
        ("html", "soft", "link"),
        ("parquet", job.name, "not a folder"),
    ):
        with pytest.raises(Failure, match=why):
            export(job, form, tmp_path / name)
    assert job.read_bytes() == before


def test_a_full_disk_leaves_the_earlier_file_and_nothing_else(job, tmp_path):
    def limit_files():
        resource.setrlimit(resource.RLIMIT_FSIZE, (2000, 2000))

    out = tmp_path / "out"
    out.write_text("earlier")
    assert_refused(run("export", "-i", job, "-f", "chrome", "-o", out, preexec_fn=limit_files), "cannot write")
    assert_refused(run("export", "-i", job, "-f", "parquet", "-o", tmp_path / "new", preexec_fn=limit_files))
    assert out.read_text() == "earlier"
    assert sorted(tmp_path.iterdir()) == [job, out]


def test_an_interrupted_export_leaves_nothing(tmp_path):
    def pieces():
        yield bytes(3 << 20)
        raise KeyboardInterrupt

    def fill(folder):
        (folder / "half").touch()
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        save_file(str(tmp_path / "file"), pieces(), None)
    with pytest.raises(KeyboardInterrupt):
        save_folder(str(tmp_path / "folder"), fill, "key", None)
    assert not list(tmp_path.iterdir())


def test_an_export_is_as_private_as_its_trace_and_can_go_to_a_pipe(job, tmp_path):
    out = tmp_path / "out"
    told = json.loads(command("export", "-i", job, "-f", "folded", "-o", out, "--json"))
    assert told == {"format": "folded", "path": str(out), "bytes": out.stat().st_size, "warnings": []}
    assert stat.S_IMODE(out.stat().st_mode) == 0o600
    assert command("export", "-i", job, "-f", "folded", "-o", "-") == out.read_text()


def test_what_was_not_recorded_or_does_not_apply_is_refused(job, tmp_path):
    with pytest.raises(Failure, match="Record again with --ops"):
        export(job, "pprof", tmp_path / "out", "--measure", "ops")
    with pytest.raises(Failure, match="No such file"):
        export(job, "parquet", tmp_path / "missing/out")
    assert_refused(run("export", "-i", job, "-f", "chrome", "--measure", "live", "-o", "-"), "--measure", status=2)
    assert list(tmp_path.iterdir()) == [job]


def test_a_truncated_trace_is_exported_with_a_warning(job, tmp_path):
    job.write_bytes(job.read_bytes()[:-700])
    told = json.loads(command("export", "-i", job, "-f", "chrome", "-o", tmp_path / "out", "--json"))
    assert "truncated" in told["warnings"][0]
    assert json.loads((tmp_path / "out").read_bytes())["otherData"]["warnings"] == told["warnings"]
