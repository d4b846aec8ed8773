"""A run's checkpoints on disk. Only a complete checkpoint ever has a name of the form `step-N`."""

import os
import re
import shutil
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from dsbatch.errors import DsbatchError, UnreadableError
from dsbatch.files import cannot_write
from dsbatch.records import json_io

FOLDER = "checkpoints"
_MANIFEST = "checkpoint.json"
_SCRATCH = "unfinished"
_KEPT = 2


@dataclass(frozen=True)
class Manifest:
    step: int
    """The number of completed steps."""
    job: dict[str, Any]
    gpus: int
    cuts: list[int]
    monitor: dict[str, Any]
    engine: dict[str, int | float]
    """The engine's counters and loss scale."""
    files: dict[str, int]
    """Each file's size in bytes, by its name."""


def folder_of(directory: Path, step: int) -> Path:
    return directory / FOLDER / f"step-{step}"


def listed(directory: Path) -> list[Path]:
    """The run's checkpoint folders, newest first."""
    found = (path for path in (directory / FOLDER).glob("step-*") if re.fullmatch(r"step-[0-9]+", path.name))
    return sorted(found, key=lambda path: -int(path.name.partition("-")[2]))


def newest(directory: Path) -> tuple[Manifest | None, list[str]]:
    """The manifest of the newest complete checkpoint, and what is wrong with each newer one."""
    faults: list[str] = []
    for folder in listed(directory):
        try:
            return _read(folder), faults
        except UnreadableError as error:
            faults.append(str(error))
    if faults:
        raise UnreadableError(
            f"{faults[0]} No other checkpoint is complete; --overwrite starts the run from scratch."
        )
    return None, []


def scratch_of(directory: Path) -> Path:
    return directory / FOLDER / _SCRATCH


def begin(directory: Path) -> None:
    scratch = scratch_of(directory)
    shutil.rmtree(scratch, ignore_errors=True)
    try:
        scratch.mkdir(parents=True)
    except OSError as error:
        raise cannot_write(scratch, error) from error


def commit(directory: Path, manifest: Manifest) -> None:
    """Turn the files in the scratch folder into a checkpoint, and drop the oldest."""
    scratch, target = scratch_of(directory), folder_of(directory, manifest.step)
    if _missing(scratch, manifest):
        raise DsbatchError(
            f"Rank 0 cannot see all ranks' files in {scratch}. Use an output_dir that all nodes share."
        )
    json_io.write_json(scratch / _MANIFEST, {"format": json_io.FORMAT, **asdict(manifest)})
    try:
        for damaged in (path for path in listed(directory) if int(path.name[5:]) >= manifest.step):
            _remove(damaged)  # The run resumed from an earlier checkpoint than this one.
        scratch.rename(target)
        _flush(target.parent)
        for old in listed(directory)[_KEPT:]:
            _remove(old)
    except OSError as error:
        raise cannot_write(target, error) from error


def clear(directory: Path) -> None:
    for folder in reversed(listed(directory)):
        _remove(folder)


def _read(folder: Path) -> Manifest:
    path = folder / _MANIFEST
    manifest = json_io.read_record(Manifest, path)
    if name := _missing(folder, manifest):
        raise UnreadableError(f"{folder / name} is missing or truncated.")
    if folder != folder_of(folder.parents[1], manifest.step):
        raise UnreadableError(f"{folder} holds step {manifest.step}, so it must have been renamed.")
    return manifest


def _missing(folder: Path, manifest: Manifest) -> str | None:
    sizes = {path.name: path.stat().st_size for path in folder.iterdir() if path.is_file()}
    return next((name for name, size in manifest.files.items() if sizes.get(name) != size), None)


def _remove(folder: Path) -> None:
    """Rename the folder before deleting it, so that a kill cannot leave a partial `step-N` behind."""
    doomed = folder.with_name("removed")
    shutil.rmtree(doomed, ignore_errors=True)
    shutil.rmtree(folder.rename(doomed), ignore_errors=True)


def _flush(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    with suppress(OSError):  # Some network file systems cannot sync a folder.
        os.fsync(descriptor)
    os.close(descriptor)
