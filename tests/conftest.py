import functools
import importlib.util
import itertools
import os
import platform
import shutil
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
from gpus import PYTHON, STANDIN, Gpu
from harness import TARGETS, TESTS, Recording, Started, run
from hypothesis import settings

# Another Python, with another PyTorch, can be put under the live tests.
TARGET_PYTHON = os.environ.get("TENSORSNOOP_TEST_PYTHON", sys.executable)

# scripts/matrix and scripts/test-kernel run these, with what they need.
collect_ignore = ["kernel", "matrix"]
pytest_plugins = ["pages"]
# The stand-in for a GPU is built only on x86-64.
if STANDIN and platform.machine() != "x86_64":
    collect_ignore.append("gpu")

# scripts/test unpacks programs here.
os.environ["PATH"] += f"{os.pathsep}{TESTS.parent}/.venv/tools/usr/bin"

# Inductor's trials of vector instructions and its precompiled headers take longer than the tests' small kernels.
os.environ |= {"TORCHINDUCTOR_VEC_ISA_OK": "0", "TORCHINDUCTOR_CPP_CACHE_PRECOMPILE_HEADERS": "0"}

# A shell's background job ignores Ctrl-C, and the commands under test would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")


def pytest_sessionstart(session):
    """Where a report wraps depends on this checkout's paths, so only the tests of wrapping have a narrow terminal."""
    if session.config.pluginmanager.has_plugin("terminalreporter"):
        session.config.get_terminal_writer().fullwidth = shutil.get_terminal_size().columns
    os.environ["COLUMNS"] = "1000"


def unavailable(reason):
    if os.environ.get("CI"):
        pytest.fail(f"CI allows no skips: {reason}")
    pytest.skip(reason)


def need_program(name):
    if not shutil.which(name):
        unavailable(f"{name} is not installed")


@functools.cache
def why_not_live():
    if importlib.util.find_spec("torch") is None:
        return "torch is not installed"
    doctor = run("doctor")
    if doctor.returncode != 0:
        return f"this host cannot record:\n{doctor.stdout}{doctor.stderr}"
    return None


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    run_folder = tmp_path_factory.getbasetemp()
    run_folder = run_folder.parent if "PYTEST_XDIST_WORKER" in os.environ else run_folder
    os.environ.setdefault("TENSORSNOOP_CACHE_DIR", str(run_folder / "cache"))
    # Under sudo, the commands that tests record would run as the caller.
    for name in ("SUDO_UID", "SUDO_GID"):
        os.environ.pop(name, None)


class Live:
    """Starts a test's targets and recorders, and kills them when the test ends."""

    def __init__(self, folder):
        self.folder = folder
        self._started = []
        self._numbers = itertools.count()

    def keep(self, process):
        self._started.append(process)
        return process

    def start(self, program, *arguments, python=TARGET_PYTHON, ready=True, **options):
        process = self.keep(Started([python, TARGETS / program, *arguments], **options))
        return self.ready(process) if ready else process

    def ready(self, process):
        try:
            process.out.until("READY")
        except AssertionError:
            pytest.fail(process.err.rest())
        return process

    def launch(self, *arguments, **options):
        return self.keep(Recording(self.folder / f"{next(self._numbers)}.data", arguments, **options))

    def record(self, target, *arguments, **options):
        return self.launch("-p", target.pid, *arguments, **options).attached()

    def trace(self, target, request, *arguments, **options):
        """Records one request, and gives the trace and the target's answer."""
        recording = self.record(target, *arguments, **options)
        answer = target.ask(request)
        return recording.stop(), answer

    def close(self):
        for process in reversed(self._started):
            process.kill()


def _live(folder):
    if reason := why_not_live():
        unavailable(reason)
    live = Live(folder)
    yield live
    live.close()


@pytest.fixture
def live(tmp_path):
    yield from _live(tmp_path)


@pytest.fixture(scope="module")
def module_live(tmp_path_factory):
    yield from _live(tmp_path_factory.mktemp("live"))


def need_gpu():
    if not PYTHON.exists():
        unavailable("there is no stand-in for a GPU; run scripts/build-standin")


@pytest.fixture
def gpu(live):
    need_gpu()
    return Gpu(live)


@pytest.fixture(scope="module")
def module_gpu(module_live):
    need_gpu()
    return Gpu(module_live)


@pytest.fixture(scope="module")
def unrecorded_gpu(tmp_path_factory):
    """Serves tests that only read memory, and so run where BPF does not."""
    need_gpu()
    live = Live(tmp_path_factory.mktemp("gpu"))
    yield Gpu(live)
    live.close()


@pytest.fixture
def open_folder():
    """Gives a folder that any user can reach and write, as none of pytest's own is."""
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        os.chmod(folder, 0o777)
        yield Path(folder)


@pytest.fixture(scope="session")
def torch_folder():
    spec = importlib.util.find_spec("torch")
    if spec is None:
        unavailable("torch is not installed")
    return Path(spec.origin).parent


@pytest.fixture(scope="session")
def c10_shim(tmp_path_factory, torch_folder):
    """Lets a Python that has no torch call PyTorch's real allocator."""
    need_program("g++")
    # scripts/test-kernel has it built outside the emulator, in which that takes minutes.
    library = Path(os.environ.get("TENSORSNOOP_TEST_SHIM") or tmp_path_factory.mktemp("shim") / "libshim.so")
    if library.exists():
        return library
    link = [f"-L{torch_folder}/lib", f"-Wl,-rpath,{torch_folder}/lib", "-lc10"]
    flags = ["-std=c++20", "-O1", "-g", "-shared", "-fPIC", f"-I{torch_folder}/include"]
    subprocess.run(["g++", *flags, TARGETS / "c10_shim.cpp", "-o", library, *link], check=True)
    return library


@pytest.fixture
def bare(live, c10_shim):
    """Starts a target that has libc10 and no torch, which takes a moment and not seconds."""
    return lambda **options: live.start("bare.py", c10_shim, **options)


def other_python(version):
    path = TESTS.parent / ".pythons" / version / "bin/python"
    if not path.exists():
        unavailable(f"Python {version} is missing; run scripts/fetch-pythons")
    return path
