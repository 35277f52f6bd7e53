"""Recognises an error that comes from a resource limit. It imports little, as an import may be what failed."""

import errno
import os
import resource


def causes_of(error: BaseException | None) -> list[BaseException]:
    return [error, *causes_of(error.__cause__ or error.__context__)] if error else []


def limit_behind(error: BaseException) -> str | None:
    """A library that meets a limit raises nearly anything, such as an ImportError or a RuntimeError."""
    causes = causes_of(error)
    if any(os.strerror(errno.EMFILE) in str(each) for each in causes):
        files = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        return f"{files:,} open files are not enough. Raise `ulimit -n`."
    if isinstance(error, OSError) and error.errno not in (errno.ENOMEM, None):
        return None
    for limit, flag in ((resource.RLIMIT_AS, "-v"), (resource.RLIMIT_DATA, "-d")):
        if (most := resource.getrlimit(limit)[0]) != resource.RLIM_INFINITY:
            cause = str(causes[-1]).strip().partition("\n")[0][:200] or "out of memory"
            return f"{cause}, most likely as memory is limited to {most >> 20:,} MiB. Raise `ulimit {flag}`."
    if any(isinstance(each, MemoryError) for each in causes):
        return "out of memory. Free some, and try again."
    return None
