import os
import platform
import re
import shutil
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest
from conftest import other_python
from harness import COMMAND, TESTS, assert_refused, run

from tracer.capture.bpf import bcc_loader

UV = Path(sys.executable).with_name("uv")
# This mounts an empty folder over bcc's package, and /dev/null over each of its libraries.
HIDE_BCC = (
    'mount -t tmpfs none "$0" && for each in /usr/lib/*/libbcc*; do mount --bind /dev/null "$each"; done; exec "$@"'
)


@pytest.fixture
def source(tmp_path):
    """Gives a fresh repository with a copy of every file of this checkout that git does not ignore."""
    listed = ["git", "-C", TESTS.parent, "ls-files", "-z", "--cached", "--others", "--exclude-standard"]
    for name in subprocess.check_output(listed, text=True).split("\0"):
        if (TESTS.parent / name).is_file():
            (tmp_path / "source" / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(TESTS.parent / name, tmp_path / "source" / name)
    git = ["git", "-C", tmp_path / "source", "-c", "user.name=test", "-c", "user.email=test@localhost"]
    for arguments in (["init", "-q"], ["add", "."], ["commit", "-qm", "test"]):
        subprocess.run([*git, *arguments], check=True)
    return tmp_path / "source"


def assert_finds_a_leak(target, command, folder, **variables):
    options = {"command": command, "cwd": folder, "env": os.environ | {"TENSORSNOOP_CACHE_DIR": "cache"} | variables}
    recorded = run("record", "-p", target.pid, "-d", 1.5, **options)
    assert recorded.returncode == 0, recorded.stderr
    assert "# LEAK" in run("leaks", **options).stdout


def test_a_wheel_under_another_python_finds_a_leak_with_no_bcc_and_no_cache(live, bare, source, tmp_path):
    """conda-forge's Python also lacks some of `os`, such as pidfd_open and memfd_create."""
    environment = os.environ | {"UV_TOOL_DIR": str(tmp_path / "tools"), "UV_TOOL_BIN_DIR": str(tmp_path / "bin")}
    subprocess.run([sys.executable, "-m", "pip", "wheel", "-q", "--no-deps", "-w", tmp_path, source], check=True)
    shutil.rmtree(source)
    install = [UV, "tool", "install", "-q", "--system-certs", "--python", other_python("3.13"), *tmp_path.glob("*.whl")]
    subprocess.run(install, check=True, env=environment)
    installed = ["unshare", "--mount", "sh", "-c", HIDE_BCC, bcc_loader.find(), tmp_path / "bin/tensorsnoop"]

    target = bare()
    target.tell("leak 60")
    assert_finds_a_leak(target, installed, tmp_path)
    asking = os.environ | {"TENSORSNOOP_BCC": bcc_loader.find()}
    assert_refused(run("record", "-p", target.pid, command=installed, cwd=tmp_path, env=asking), "bcc is not installed")


def test_an_install_from_a_git_url_records_without_torch(live, bare, source, tmp_path):
    environment = tmp_path / "environment"
    subprocess.run([sys.executable, "-m", "venv", environment], check=True)
    subprocess.run([environment / "bin/pip", "install", "-q", "--no-compile", f"git+file://{source}"], check=True)
    shutil.rmtree(source)
    assert not list(environment.glob("lib/*/site-packages/torch"))
    target = bare()
    target.tell("leak 60")
    assert_finds_a_leak(target, [environment / "bin/tensorsnoop"], tmp_path)


def test_the_hosts_bcc_compiles_when_asked_and_again_when_its_result_is_damaged(live, bare, tmp_path):
    target = bare()
    target.tell("leak 100")
    assert_finds_a_leak(target, COMMAND, tmp_path, TENSORSNOOP_BCC=bcc_loader.find())
    (cached,) = tmp_path.glob("cache/probes-*")
    whole = cached.read_bytes()
    cached.write_bytes(whole[:5000] + bytes(8) + whole[5008:-1])
    assert_finds_a_leak(target, COMMAND, tmp_path, TENSORSNOOP_BCC=bcc_loader.find())
    assert cached.read_bytes() == whole


def test_gpu_check_needs_only_python_pytorch_and_the_carried_wheels(live, source, torch_folder, tmp_path):
    """The script runs on the CPU, under a Python that has neither pip nor any package but PyTorch's own."""
    version = f"{sys.version_info.major}.{sys.version_info.minor}"
    fetch = ["--fetch", version, "--machine", platform.machine()]
    subprocess.run([sys.executable, source / "scripts/gpu-check", *fetch], check=True)
    assert sum(each.stat().st_size for each in (source / ".wheels").iterdir()) <= 50e6
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "host"], check=True)
    for name in ("torch", "torchgen", "functorch", "sympy", "mpmath", "networkx", "filelock", "typing_extensions.py"):
        (tmp_path / f"host/lib/python{version}/site-packages" / name).symlink_to(torch_folder.parent / name)

    command = ["unshare", "--net", tmp_path / "host/bin/python", source / "scripts/gpu-check", "--device", "cpu"]
    checked = subprocess.run(command, capture_output=True, text=True)
    assert checked.returncode == 0, checked.stdout + checked.stderr
    results = [re.split(" {2,}", line)[1] for line in checked.stdout.splitlines()[2:]]
    assert Counter(results) == {"available": 1, "passed": 6, "measured": 4}
