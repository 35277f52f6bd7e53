"""One module per architecture, each with the same names."""

import platform

from tracer.model.errors import Failure
from tracer.target.arch import x86_64 as host

__all__ = ["host", "require_supported"]


def require_supported() -> None:
    if platform.machine() != "x86_64":
        raise Failure(
            f"recording works on x86-64 only, and this machine is {platform.machine()}",
            "Record on an x86-64 machine; its traces open anywhere.",
        )
