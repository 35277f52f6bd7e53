"""There is one module for each architecture, and each has the same names."""

import platform
from typing import TYPE_CHECKING

from tracer.failures import Failure
from tracer.target.arch import arm64, x86_64

__all__ = ["BY_ELF_MACHINE", "host", "require_supported"]

_BY_MACHINE = {"x86_64": x86_64, "aarch64": arm64}
BY_ELF_MACHINE = {module.ELF_MACHINE: module for module in _BY_MACHINE.values()}

if TYPE_CHECKING:
    host = x86_64
else:
    # Any other machine can still read traces.
    host = _BY_MACHINE.get(platform.machine(), x86_64)


def require_supported() -> None:
    if platform.machine() not in _BY_MACHINE:
        raise Failure(
            f"recording works on x86-64 and arm64 only, and this machine is {platform.machine()}",
            "Record on one of those; its traces open anywhere.",
        )
