"""Atomic writes: a killed process leaves a file's old content or the new, never a partial file."""

import errno
import os
import shutil
import stat
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from dsbatch.errors import UnreadableError


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a temporary path, which atomically replaces `path` if the block ends without an error."""
    try:
        old = _status(path)
        if old and not stat.S_ISREG(old.st_mode):
            yield path  # A pipe or a device such as /dev/stdout must be written to, not replaced.
            return
        if old and not (old.st_mode & 0o222 and os.access(path, os.W_OK)):  # Root passes the second test.
            raise UnreadableError(f"{path} is read-only. Make it writable, or choose another path.")
        target = Path(os.path.realpath(path))  # A symbolic link stays a link.
        target.parent.mkdir(parents=True, exist_ok=True)
        scratch = target.with_name(f".{target.name[:50]}.{os.getpid()}.tmp")
        try:
            yield scratch
            with scratch.open("rb") as file:
                os.fsync(file.fileno())
            if not old or _take_attributes(scratch, target, old):
                scratch.replace(target)
            else:
                shutil.copyfile(scratch, target)
        finally:
            scratch.unlink(missing_ok=True)
    except OSError as error:
        raise cannot_write(path, error) from error


def _status(path: Path) -> os.stat_result | None:
    """None if there is no such file. Unlike `exists`, it raises on a loop of symbolic links."""
    with suppress(FileNotFoundError):
        return path.stat()
    return None


def _take_attributes(scratch: Path, target: Path, old: os.stat_result) -> bool:
    """Copy the owner, mode and access list. False if this user cannot give a file to that owner."""
    new = scratch.stat()
    try:
        if (new.st_uid, new.st_gid) != (old.st_uid, old.st_gid):
            os.chown(scratch, old.st_uid, old.st_gid)
    except OSError:
        return False
    shutil.copystat(target, scratch)
    os.utime(scratch)
    return True


def is_within(path: Path, place: Path) -> bool:
    """True if `path` is `place` or lies inside it, whatever symbolic links lead to either."""
    return Path(os.path.realpath(path)).is_relative_to(os.path.realpath(place))


def write_atomically(path: Path, content: bytes, like: Path | None = None) -> None:
    """Write `content` atomically. The file also gets the executable bits of `like`."""
    with replacing(path) as scratch:
        scratch.write_bytes(content)
        if like and like.is_file() and scratch != path:
            scratch.chmod(scratch.stat().st_mode | like.stat().st_mode & 0o111)


def check_writable(directory: Path) -> None:
    """Raise unless files can be made in `directory`, which need not exist yet."""
    try:
        nearest = next(path for path in (directory, *directory.parents) if _status(path))
        tempfile.TemporaryFile(dir=nearest).close()
    except OSError as error:
        raise cannot_write(directory, error) from error


def cannot_write(path: Path, error: OSError) -> UnreadableError:
    is_full = error.errno in (errno.ENOSPC, errno.EDQUOT)
    fix = "Free some space, or choose another path" if is_full else "Choose another path"
    return UnreadableError(f"Cannot write {path}: {error.strerror or error}. {fix}.")
