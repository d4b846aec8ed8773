"""Fetching a dataset's files, or saying how to get them by hand."""

import hashlib
import http.client
import urllib.request
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from dsbatch.errors import DsbatchError, UnreadableError, one_line
from dsbatch.files import write_atomically

_TIMEOUT_SECONDS = 15


@dataclass(frozen=True)
class Download:
    path: Path
    """Where the file goes, inside the data folder."""
    urls: list[str]
    """Mirrors, tried in turn."""
    md5: str


def download(name: str, files: Sequence[Download], into: Path, data_dir: Path) -> None:
    """Fetch those of `files` that are not in `into`. If that fails, ask for them in `data_dir`."""
    for file in files:
        if (into / file.path).is_file():
            continue
        try:
            write_atomically(into / file.path, _fetch(file))
        except (OSError, http.client.HTTPException) as error:
            wanted = "".join(f"\n  {each.path.name}  ({each.urls[0]})" for each in files)
            folder = (data_dir / file.path.parent).absolute()
            raise DsbatchError(
                f"{name} is not in {data_dir}, and the download failed ({one_line(error)}). Point "
                f"dsbatch.data_dir at a copy, or put this in {folder}:{wanted}"
            ) from error


def damaged(path: Path, cause: str) -> UnreadableError:
    return UnreadableError(f"Cannot read {path}: {cause}. Replace it, or delete it to download it again.")


def _fetch(file: Download) -> bytes:
    failure: Exception = OSError("no address")
    for url in file.urls:
        try:
            with urllib.request.urlopen(url, timeout=_TIMEOUT_SECONDS) as response:
                content: bytes = response.read()
        except (OSError, http.client.HTTPException) as error:
            failure = error
            continue
        if hashlib.md5(content, usedforsecurity=False).hexdigest() == file.md5:
            return content
        failure = OSError(f"{file.path.name} came with a wrong checksum")
    raise failure
