"""Finds a file as a process with another root folder would, such as one in a container."""

import contextlib
import errno
import os
import stat
from collections.abc import Iterator

_MOST_DETOURS = 64


def _walk(root: int, names: list[str]) -> int | list[str]:
    """Opens a path one name at a time. At the first link or "..", it returns the path to walk instead."""
    handle = os.dup(root)
    with contextlib.ExitStack() as undo:
        undo.callback(lambda: os.close(handle))
        for at, name in enumerate(names):
            if name == "..":
                return names[:at][:-1] + names[at + 1 :]
            folder, handle = handle, os.open(name, os.O_PATH | os.O_NOFOLLOW, dir_fd=handle)
            os.close(folder)
            if stat.S_ISLNK(os.fstat(handle).st_mode):
                target = os.readlink("", dir_fd=handle)
                return ([] if target.startswith("/") else names[:at]) + target.split("/") + names[at + 1 :]
        undo.pop_all()
    return handle


@contextlib.contextmanager
def found_under(root: int, path: str) -> Iterator[str]:
    """Yields a name for the file, which is not opened: it may be a device.

    The kernel would follow an absolute link from our root and not from this one. openat2 can prevent that, but
    gVisor and older kernels lack it.
    """
    if "\0" in path:
        raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT))
    names = path.split("/")
    for _ in range(_MOST_DETOURS):
        found = _walk(root, [name for name in names if name not in ("", ".")])
        if isinstance(found, int):
            try:
                yield f"/proc/self/fd/{found}"
            finally:
                os.close(found)
            return
        names = found
    raise OSError(errno.ELOOP, os.strerror(errno.ELOOP))
