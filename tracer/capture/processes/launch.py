"""Starts the command of `record -- COMMAND`, as the user who called sudo."""

import os
import pwd
import subprocess
from collections.abc import Sequence
from typing import Any

from tracer.failures import Failure, survived


def sudo_caller() -> tuple[int, int] | None:
    user, group = os.environ.get("SUDO_UID", ""), os.environ.get("SUDO_GID", "")
    return (int(user), int(group)) if user.isdecimal() and group.isdecimal() else None


def _environment_as_given() -> dict[bytes, bytes]:
    """Ours has gained settings for our own libraries since."""
    with open("/proc/self/environ", "rb") as file:
        return {name: value for name, _, value in (v.partition(b"=") for v in file.read().split(b"\0")) if name}


def launch(command: Sequence[str]) -> subprocess.Popen[bytes]:
    environment = _environment_as_given()
    identity: dict[str, Any] = {}
    if (caller := sudo_caller()) and caller[0] != 0:
        identity = {"user": caller[0], "group": caller[1], "extra_groups": []}
        with survived("find the caller's account", KeyError):
            account = pwd.getpwuid(caller[0])
            identity["extra_groups"] = os.getgrouplist(account.pw_name, caller[1])
            own = {"HOME": account.pw_dir, "USER": account.pw_name, "LOGNAME": account.pw_name}
            environment |= {os.fsencode(name): os.fsencode(value) for name, value in own.items()}
    try:
        # Our own descriptors close on exec. Those that we were given are the command's.
        return subprocess.Popen(command, env=environment, close_fds=False, **identity)
    except OSError as error:
        raise Failure(
            f"cannot run {command[0]}: {error.strerror}",
            "sudo changes PATH, so give the program's full path.",
        ) from None
