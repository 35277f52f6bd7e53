"""Creates the trace file safely. Root is often writing into a folder that someone else controls."""

import errno
import os
import secrets
import stat

from tracer.failures import Failure, log, survived

_COPY_BYTES = 1 << 20


class Draft:
    """A draft is a file that has no name, or a hidden one, until it is published."""

    def __init__(self, folder: int, owner: tuple[int, int] | None) -> None:
        self._folder = folder
        self._name: str | None = None
        self.size = 0
        try:
            self._descriptor = os.open(".", os.O_TMPFILE | os.O_RDWR, 0o600, dir_fd=folder)
        except OSError as error:
            log.debug("could not make a file with no name: %s", error)
            self._name = self._hidden_name()
            self._descriptor = os.open(self._name, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600, dir_fd=folder)
        # Some file systems have neither modes nor owners.
        with survived("set the trace's mode and owner", PermissionError):
            os.fchmod(self._descriptor, 0o600)
            if owner:
                os.fchown(self._descriptor, *owner)

    @staticmethod
    def _hidden_name() -> str:
        return f".tensorsnoop-{secrets.token_hex(6)}"

    def append(self, data: bytes) -> None:
        """Writes all of it or none, so that a full disk leaves whole packets."""
        written = 0
        try:
            while written < len(data):
                written += os.pwrite(self._descriptor, memoryview(data)[written:], self.size + written)
        except OSError:
            with survived("cut off half of a packet", OSError):
                os.ftruncate(self._descriptor, self.size)
            raise
        self.size += written

    def copy_to(self, other: "Draft") -> None:
        for offset in range(0, self.size, _COPY_BYTES):
            other.append(os.pread(self._descriptor, _COPY_BYTES, offset))

    @property
    def is_deleted(self) -> bool:
        return os.fstat(self._descriptor).st_nlink == 0

    def is_at(self, path: str) -> bool:
        return os.path.exists(path) and os.path.samestat(os.stat(path), os.fstat(self._descriptor))

    def publish(self, name: str) -> None:
        if self._name is None:
            hidden = self._hidden_name()
            os.link(f"/proc/self/fd/{self._descriptor}", hidden, dst_dir_fd=self._folder, follow_symlinks=True)
            self._name = hidden
        os.rename(self._name, name, src_dir_fd=self._folder, dst_dir_fd=self._folder)
        self._name = None

    def close(self) -> None:
        os.close(self._descriptor)
        if self._name:
            with survived("remove a draft", OSError):
                os.unlink(self._name, dir_fd=self._folder)


class Output:
    """An output is where a trace goes. Nothing there is touched until there is something to put in its place."""

    def __init__(self, path: str, owner: tuple[int, int] | None = None, flag: str = "-o") -> None:
        """`flag` is the option by which the user named the file."""
        self.path, self.remedy = path, f"Name another file with {flag}."
        self._owner = owner
        folder, self._name = os.path.split(path)
        try:
            self._folder = os.open(folder or ".", os.O_RDONLY | os.O_DIRECTORY)
            for name in (self._name or ".", f"{self._name}.old"):
                self._require_replaceable(name, os.path.join(folder, name))
            trial = self.draft()
            try:
                trial.append(b"\0")
            finally:
                trial.close()
        except OSError as error:
            raise self.failure(error) from None

    def _exists(self, name: str) -> bool:
        return os.access(name, os.F_OK, dir_fd=self._folder, effective_ids=True, follow_symlinks=False)

    def _require_replaceable(self, name: str, shown: str) -> None:
        if self._exists(name):
            mode = os.stat(name, dir_fd=self._folder, follow_symlinks=False).st_mode
            # Renaming onto a link replaces the link, and leaves what it points to alone.
            if not stat.S_ISREG(mode) and not (stat.S_ISLNK(mode) and name != self._name):
                what = "a symbolic link, which is never followed" if stat.S_ISLNK(mode) else "not a regular file"
                raise Failure(f"cannot write {shown}: it is {what}", self.remedy)

    def failure(self, error: OSError) -> Failure:
        remedy = "Raise `ulimit -n`." if error.errno == errno.EMFILE else self.remedy
        return Failure(f"cannot write {self.path}: {error.strerror}", remedy)

    def draft(self) -> Draft:
        return Draft(self._folder, self._owner)

    def publish(self, draft: Draft, keep_old: bool) -> None:
        if keep_old and self._exists(self._name):
            with survived("keep an earlier trace", FileNotFoundError):
                os.rename(self._name, f"{self._name}.old", src_dir_fd=self._folder, dst_dir_fd=self._folder)
        draft.publish(self._name)

    def close(self) -> None:
        os.close(self._folder)
