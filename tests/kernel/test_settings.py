"""These tests change the kernel's settings, so only scripts/test-kernel runs them, in its guest.

Lockdown cannot be undone, so its test must come last.
"""

import os
import platform
import re
import sys
from pathlib import Path

import pytest
from harness import AS_NOBODY, COMMAND, TARGETS, Started, assert_refused, run, with_only

pytestmark = pytest.mark.skipif(
    not os.environ.get("TENSORSNOOP_TEST_DISPOSABLE_KERNEL"), reason="it would change this machine's kernel settings"
)
CAPABLE = [*with_only(["bpf", "perfmon", "sys_ptrace", "dac_read_search"]), *COMMAND]
# The guests are distributions' kernels, which lack bpf_get_attach_cookie if and only if they are this old.
IS_TOO_OLD = tuple(map(int, re.findall(r"\d+", platform.release())[:2])) < (5, 15)


@pytest.fixture(scope="module")
def target(c10_shim):
    started = Started([*AS_NOBODY, sys.executable, TARGETS / "bare.py", c10_shim])
    started.out.until("READY")
    started.ask("make_older_tensor")
    yield started
    started.kill()


def set_kernel(name, value):
    Path("/proc/sys/kernel", name).write_text(str(value))


def test_a_kernel_records_or_is_refused_by_the_name_of_what_it_lacks(target, tmp_path):
    set_kernel("panic_on_warn", 1)
    for mode in ([], ["--cpu"]):
        result = run("record", "-p", target.pid, "-d", 0.1, *mode, cwd=tmp_path)
        if IS_TOO_OLD:
            assert_refused(result, "lacks bpf_get_attach_cookie", "Linux 5.15", "`census`")
        else:
            assert result.returncode == 0, result.stderr
    assert "4.0 KiB on cpu" in run("census", "-p", target.pid).stdout


def test_yama_is_named_when_it_refuses_a_user_their_own_process(target):
    nobodys = [*AS_NOBODY, *COMMAND]
    set_kernel("yama/ptrace_scope", 0)
    assert "4.0 KiB" in run("why", "-p", target.pid, command=nobodys).stdout
    set_kernel("yama/ptrace_scope", 1)
    assert_refused(run("why", "-p", target.pid, command=nobodys), "Yama", "ptrace_scope is 1", "sudo")
    assert "not available  census, why, tls -p (see Yama)" in run("doctor", command=nobodys).stdout


def test_perf_event_paranoid_is_named_where_it_refuses_cap_perfmon(target, open_folder):
    set_kernel("perf_event_paranoid", 3)
    result = run("record", "--cpu", "-p", target.pid, "-d", 0.1, command=CAPABLE, cwd=open_folder)
    # Level 3 is Debian's own. To any other kernel it means the same as 2.
    if IS_TOO_OLD:
        assert "perf_event_paranoid is 3" in run("doctor", command=CAPABLE).stdout
    elif "Debian" in platform.version():
        assert_refused(result, "perf_event_paranoid is 3", "CAP_SYS_ADMIN")
    else:
        assert result.returncode == 0, result.stderr


def test_lockdown_is_named_also_where_securityfs_is_not_mounted(target, tmp_path):
    Path("/sys/kernel/security/lockdown").write_text("confidentiality")
    assert re.search(r"failed +lockdown", run("doctor").stdout)
    hidden = ["unshare", "--mount", "sh", "-c", 'umount /sys/kernel/security && exec "$@"', "-", *COMMAND]
    assert_refused(run("record", "-p", target.pid, command=hidden, cwd=tmp_path), "lacks" if IS_TOO_OLD else "lockdown")
    assert "4.0 KiB on cpu" in run("census", "-p", target.pid).stdout
