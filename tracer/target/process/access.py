"""Tells why a process or one of its files cannot be read, and how to get the privileges that are missing."""

import errno
import os
import pwd
import shlex
import site
import sys

from tracer.failures import Failure, survived

READING_STILL_WORKS = "`stacks`, `census`, `why` and `tls` need neither root nor BPF for your own processes."
CAP_SYS_PTRACE, CAP_SYS_ADMIN = 19, 21
_YAMA_SCOPE = "/proc/sys/kernel/yama/ptrace_scope"


class Inaccessible(PermissionError):
    """A file that a process has mapped cannot be opened, for a cause that the user can be told."""

    def __init__(self, cause: str, next_step: str) -> None:
        super().__init__(errno.EACCES, cause)
        self.next_step = next_step


def kernel_setting(path: str) -> str:
    """Reads a file under /proc/sys or /sys, or returns nothing if this kernel has no such setting."""
    with survived(f"read {path}", OSError), open(path) as file:
        return file.read().strip()
    return ""


def has_capability(number: int) -> bool:
    with open("/proc/self/status", "rb") as status:
        return bool(next(int(line.split()[1], 16) for line in status if line.startswith(b"CapEff:")) >> number & 1)


def user_name(uid: int) -> str:
    with survived("find a user's name", KeyError):
        return pwd.getpwuid(uid).pw_name
    return f"user {uid}"


def sudo_line() -> str:
    """Gives this very command under sudo, which has a PATH of its own and drops most variables."""
    is_script = os.path.isfile(sys.argv[0]) and os.access(sys.argv[0], os.X_OK)
    command = [os.path.abspath(sys.argv[0]), *sys.argv[1:]] if is_script else [sys.executable, *sys.orig_argv[1:]]
    needed = {name: value for name, value in os.environ.items() if name.startswith(("TENSORSNOOP_", "PYTHONPATH"))}
    # Root does not use a cache that is another user's.
    needed.pop("TENSORSNOOP_CACHE_DIR", None)
    if site.getusersitepackages() in sys.path:
        needed["PYTHONUSERBASE"] = site.getuserbase()
    settings = ["env", *(f"{name}={value}" for name, value in needed.items())] if needed else []
    return shlex.join(["sudo", *settings, *command])


def as_root() -> str:
    """Gives the next step for what only root may do. The command comes last, so that it can be copied whole."""
    return f"Run: {sudo_line()}" if os.geteuid() else "In a container, add CAP_SYS_PTRACE and CAP_CHECKPOINT_RESTORE."


def can_record() -> bool:
    """Tells whether the user is root, or has the capability that every recording needs."""
    return os.geteuid() == 0 or has_capability(CAP_SYS_PTRACE)


def require_root() -> None:
    if not can_record():
        raise Failure("recording needs root", f"{READING_STILL_WORKS} {as_root()}")


def yama_refusal() -> Failure | None:
    """Tells whether Yama keeps this process from reading the memory of its user's other processes."""
    scope = kernel_setting(_YAMA_SCOPE)
    if scope == "3":
        return Failure(
            "Yama lets nobody read another process's memory (kernel.yama.ptrace_scope is 3)",
            "Only a reboot with a lower setting changes that.",
        )
    if scope in ("1", "2") and not has_capability(CAP_SYS_PTRACE):
        return Failure(
            f"Yama does not let users read the memory of their own processes (kernel.yama.ptrace_scope is {scope})",
            f"An administrator can allow it with `sysctl kernel.yama.ptrace_scope=0`. {as_root()}",
        )
    return None


def memory_refusal(pid: int, uid: int) -> Failure:
    """Explains why the kernel has refused the memory of a process that belongs to `uid`."""
    if uid != os.geteuid() and not has_capability(CAP_SYS_PTRACE):
        return Failure(f"process {pid} belongs to {user_name(uid)}, and reading it needs root", as_root())
    if refusal := yama_refusal():
        return refusal
    if not has_capability(CAP_SYS_PTRACE):
        return Failure(f"process {pid} has privileges that you lack, or has made itself undumpable", as_root())
    return Failure(
        f"the kernel does not let this process read process {pid}",
        "Add CAP_DAC_READ_SEARCH, and check the policy of AppArmor or SELinux.",
    )


def file_refusal(device: str, mounts: str, uid: int) -> Inaccessible:
    """Explains why a mapped file was refused, from its device in /proc/PID/maps and from /proc/PID/mountinfo."""
    numbers = ":".join(str(int(part, 16)) for part in device.split(":"))
    lines = (line for line in mounts.split("\n") if line.split(" ")[2:3] == [numbers])
    kind = next(lines, "").partition(" - ")[2].partition(" ")[0]
    if kind.startswith("fuse"):
        return Inaccessible(
            f"it is on a FUSE mount ({kind}) that admits only {user_name(uid)}, and not even root",
            "Run `census`, `why` or `tls` as that user. To record, mount it with allow_other, or write Y to "
            "/sys/module/fuse/parameters/allow_sys_admin_access (Linux 6.0 and later).",
        )
    if kind.startswith(("nfs", "lustre")) and os.geteuid() == 0:
        return Inaccessible(
            f"its file server ({kind}) does not admit root",
            f"Make the file readable by all, or run `census`, `why` or `tls` as {user_name(uid)}.",
        )
    return Inaccessible("permission to read it is denied", as_root())
