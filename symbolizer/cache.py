"""Keeps facts about files between runs, in a folder that only its owner can write."""

import contextlib
import hashlib
import os
import pwd
import secrets
import stat
from collections.abc import Iterator

from tracer.failures import log, survived

_CHECKSUM_BYTES = hashlib.sha256().digest_size


def folder() -> str:
    # sudo may keep the caller's HOME, and root must not trust what another user can write.
    with survived("find the home folder", KeyError):
        return os.environ.get("TENSORSNOOP_CACHE_DIR") or f"{pwd.getpwuid(os.geteuid()).pw_dir}/.cache/tensorsnoop"
    return f"/var/tmp/tensorsnoop-{os.geteuid()}"


def _is_private(descriptor: int) -> bool:
    status = os.fstat(descriptor)
    return status.st_uid == os.geteuid() and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)


@contextlib.contextmanager
def _opened() -> Iterator[int]:
    os.makedirs(folder(), mode=0o700, exist_ok=True)
    descriptor = os.open(folder(), os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    try:
        if not _is_private(descriptor):
            raise PermissionError("another user can write to it")
        yield descriptor
    finally:
        os.close(descriptor)


def problem() -> str | None:
    """Tells why the cache is not used, if it is not."""
    try:
        with _opened():
            return None
    except OSError as error:
        return error.strerror or str(error)


def _checksum(name: str, data: bytes) -> bytes:
    return hashlib.sha256(os.fsencode(name) + b"\0" + data).digest()


def load(name: str) -> bytes | None:
    """Returns what was saved under the name, if it is still whole."""
    with survived("read from the cache", OSError), _opened() as directory:
        descriptor = os.open(name, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=directory)
        with open(descriptor, "rb") as file:
            checksum, data = file.read(_CHECKSUM_BYTES), file.read()
            if _is_private(descriptor) and checksum == _checksum(name, data):
                return data
        log.debug("%s in the cache is damaged or not private, and will be made again", name)
    return None


def save(name: str, data: bytes) -> None:
    """Saves what it can: without a cache, work is only repeated."""
    with survived("write to the cache", OSError), _opened() as directory:
        draft = f".{secrets.token_hex(8)}"
        descriptor = os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600, dir_fd=directory)
        try:
            with open(descriptor, "wb") as file:
                file.write(_checksum(name, data) + data)
            os.rename(draft, name, src_dir_fd=directory, dst_dir_fd=directory)
        except OSError:
            os.unlink(draft, dir_fd=directory)
            raise
