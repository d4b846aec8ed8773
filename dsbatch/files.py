"""Atomic writes: a killed process leaves a file's old content or the new, never a partial file."""

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from dsbatch.errors import UnreadableError


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a temporary path, which atomically replaces `path` if the block ends without an error."""
    try:
        if path.exists() and not path.is_file():
            yield path  # A pipe or a device such as /dev/stdout must be written to, not replaced.
            return
        target = path.resolve()  # A symbolic link stays a link.
        target.parent.mkdir(parents=True, exist_ok=True)
        scratch = target.with_name(f".{target.name}.{os.getpid()}.tmp")
        try:
            yield scratch
            with scratch.open("rb") as file:
                os.fsync(file.fileno())
            if target.exists():
                shutil.copymode(target, scratch)
            scratch.replace(target)
        finally:
            scratch.unlink(missing_ok=True)
    except OSError as error:
        raise cannot_write(path, error) from error


def write_atomically(path: Path, content: bytes, like: Path | None = None) -> None:
    """Write `content` atomically. The file also gets the executable bits of `like`."""
    with replacing(path) as scratch:
        scratch.write_bytes(content)
        if like and like.is_file() and scratch != path:
            scratch.chmod(scratch.stat().st_mode | like.stat().st_mode & 0o111)


def check_writable(directory: Path) -> None:
    """Raise unless files can be made in `directory`, which need not exist yet."""
    try:
        nearest = next(path for path in (directory, *directory.parents) if path.exists())
        tempfile.TemporaryFile(dir=nearest).close()
    except OSError as error:
        raise cannot_write(directory, error) from error


def cannot_write(path: Path, error: OSError) -> UnreadableError:
    return UnreadableError(f"Cannot write {path}: {error.strerror or error}. Choose another path.")
