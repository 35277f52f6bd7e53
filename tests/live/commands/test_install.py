import shutil
import subprocess
import sys

from harness import TESTS, run


def test_a_clean_install_from_a_git_url_records_without_torch(live, bare, tmp_path):
    """pip builds a wheel from the clone, so this covers `pip install .` and a wheel too."""
    source, environment = tmp_path / "source", tmp_path / "environment"
    shutil.copytree(TESTS.parent, source, ignore=shutil.ignore_patterns(".venv", ".pythons", ".git", ".*_cache"))
    git = ["git", "-C", source, "-c", "user.name=test", "-c", "user.email=test@localhost"]
    for arguments in (["init", "-q"], ["add", "."], ["commit", "-qm", "test"]):
        subprocess.run([*git, *arguments], check=True)
    subprocess.run([sys.executable, "-m", "venv", environment], check=True)
    subprocess.run([environment / "bin/pip", "install", "-q", f"git+file://{source}"], check=True)
    shutil.rmtree(source)
    assert not list(environment.glob("lib/*/site-packages/torch"))

    target, installed = bare(), [environment / "bin/tensorsnoop"]
    target.tell("leak 60")
    recorded = run("record", "-p", target.pid, "-d", 1.5, command=installed, cwd=tmp_path)
    assert recorded.returncode == 0, recorded.stderr
    assert "# LEAK" in run("leaks", command=installed, cwd=tmp_path).stdout
