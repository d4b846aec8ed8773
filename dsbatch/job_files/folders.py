"""The folders on this machine in which a job's relative paths are looked for, the likeliest first."""

import os
from collections.abc import Sequence
from pathlib import Path


def start_folders(job_name: str) -> list[Path]:
    """Tools resolve a path in the working directory, which is often a folder above the job."""
    here = Path(job_name).parent
    return [Path(), here, *here.parents, *here.absolute().parents]


def changed_folders(job_name: str, folder: str | None) -> list[Path]:
    """Where `cd folder` leads from each start. Empty without a `cd`, or if there is no such folder."""
    if not folder or folder == ".":
        return []
    return list(filter(os.path.isdir, (start / folder for start in start_folders(job_name))))


def first_file(folders: Sequence[Path], name: str) -> str | None:
    return next(filter(os.path.isfile, (str(folder / name) for folder in folders)), None)
