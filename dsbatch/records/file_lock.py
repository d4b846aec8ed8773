"""A lock between processes, which the kernel releases when its holder dies."""

import fcntl
import os
import time
from contextlib import suppress
from pathlib import Path

from dsbatch.files import cannot_write

_held: set["FileLock"] = set()


class FileLock:
    """One process may hold it several times. An empty file, and folders made for it, go when it is released.

    It locks a file and not the directory, because NFS locks only what is open for writing.
    """

    def __init__(self, path: Path) -> None:
        self.path, self.descriptor = path, -1
        self._made: list[Path] = []

    def acquire(self, wait_seconds: float) -> bool:
        deadline = time.monotonic() + wait_seconds
        try:
            while not self._try():
                if time.monotonic() > deadline:
                    return False
                time.sleep(0.1)
        except OSError as error:
            raise cannot_write(self.path, error) from error
        _held.add(self)
        return True

    def release(self) -> None:
        if self not in _held:
            return
        _held.remove(self)
        with suppress(OSError):
            if not self._holder_here() and self._is_current() and not self.path.stat().st_size:
                self.path.unlink()
        os.close(self.descriptor)
        with suppress(OSError):
            for folder in self._made:
                folder.rmdir()

    def _try(self) -> bool:
        if other := self._holder_here():
            self.descriptor = os.dup(other.descriptor)
            return True
        self._made += [folder for folder in self.path.parents if not folder.exists()]
        self.path.parent.mkdir(parents=True, exist_ok=True)
        self.descriptor = os.open(self.path, os.O_RDWR | os.O_CREAT, 0o666)
        is_free = True
        try:
            fcntl.flock(self.descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            is_free = not isinstance(error, BlockingIOError)  # A file system without locks must still work.
        if is_free and self._is_current():
            return True
        os.close(self.descriptor)
        return False

    def _is_current(self, path: Path | None = None) -> bool:
        """False if the open file is no longer the one at the path, as when its last holder removed it."""
        with suppress(FileNotFoundError):
            return os.path.samestat(os.fstat(self.descriptor), (path or self.path).stat())
        return False

    def _holder_here(self) -> "FileLock | None":
        return next((other for other in list(_held) if other._is_current(self.path)), None)


def _drop_in_child() -> None:
    """A forked loader worker can outlive a killed rank, and must not keep the next job out."""
    while _held:
        os.close(_held.pop().descriptor)


os.register_at_fork(after_in_child=_drop_in_child)
