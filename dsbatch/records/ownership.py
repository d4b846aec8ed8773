"""Which files in an output directory dsbatch wrote, and may therefore replace or delete.

The ledger has a line `[name, fingerprint]` for each write, and `[name, null]` for each deletion. A line is
added before its file appears, so that a kill cannot leave a file of dsbatch's that looks like the user's.
"""

import json
import os
import re
import shutil
import zlib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from dsbatch.errors import DsbatchError, UnreadableError
from dsbatch.files import cannot_write, check_writable, is_within, replacing, write_atomically
from dsbatch.records import json_io
from dsbatch.records.file_lock import FileLock
from dsbatch.records.names import (
    BEST_FILE,
    CANDIDATES_FILE,
    LEDGER_FILE,
    MODEL_FILE,
    RECORDS,
    SUMMARY_FILE,
    TRIAL_FOLDER,
    best_name,
)
from dsbatch.units import MIB

_ANY_CONTENT = "any"


class OutputDirectory:
    """Write a command's results through this, inside `claimed`."""

    def __init__(self, path: Path, fix: str = "choose another -o") -> None:
        """`fix` ends the error messages."""
        self.path, self._fix = path, fix
        self.lock = FileLock(path / LEDGER_FILE)

    def check(self, names: Iterable[str], inputs: Iterable[str | Path | None] = ()) -> None:
        """Raise if writing or deleting any of `names` would destroy an input or a file of the user's."""
        check_writable(self.path)
        sources = [Path(each) for each in inputs if each]
        for name in names:
            target = self.path / name
            if source := next((each for each in sources if is_within(each, target)), None):
                raise UnreadableError(
                    f"The results in {self.path} would replace {source}, which is an input. "
                    f"Move it elsewhere, or {self._fix}."
                )
            if os.path.lexists(target) and not self.owns(name):
                raise DsbatchError(
                    f"dsbatch did not write {target}, or it has been changed since, so not even --overwrite "
                    f"replaces it. Move it elsewhere, or {self._fix}."
                )

    @contextmanager
    def claimed(
        self, names: Iterable[str], inputs: Iterable[str | Path | None] = (), wait_seconds: float = 2
    ) -> Iterator["OutputDirectory"]:
        """Keep other processes out of the directory, and `check` it. A job just killed gets time to exit."""
        check_writable(self.path)
        if not self.lock.acquire(wait_seconds):
            raise DsbatchError(f"Another job is writing to {self.path}. Wait for it to end, or {self._fix}.")
        try:
            self.check(names, inputs)
            yield self
        finally:
            self.lock.release()

    def owns(self, name: str) -> bool:
        path = self.path / name
        try:
            known = self._ledger().get(name, ())
            if name in RECORDS:
                return path.is_file() and (bool(known) or json_io.looks_like_record(path))
            return _ANY_CONTENT in known or (bool(known) and path.is_file() and _fingerprint(path) in known)
        except OSError as error:
            raise UnreadableError(f"Cannot read {error.filename}: {error.strerror}.") from error

    def trial_folders(self) -> list[str]:
        return [name for name in self._ledger() if TRIAL_FOLDER.fullmatch(name)]

    def adopt(self, name: str) -> None:
        """Call it before writing a record or a folder, which then counts as dsbatch's whatever it holds."""
        if _ANY_CONTENT not in self._ledger().get(name, ()) or not self._has_ledger():
            self.check([name])
            self._note(name, _ANY_CONTENT)

    @contextmanager
    def replacing(self, name: str) -> Iterator[Path]:
        """As `files.replacing`, for a result that becomes the user's once they change it."""
        with replacing(self.path / name) as scratch:
            yield scratch
            self.check([name])
            self._note(name, _fingerprint(scratch))

    def write(self, name: str, content: bytes | None, like: Path | None = None) -> None:
        """Write a result as `write_atomically` does. With no content, remove it."""
        if content is None:
            self.remove(name)
            return
        with self.replacing(name) as scratch:
            write_atomically(scratch, content, like)

    def remove(self, name: str) -> None:
        """Delete the file or folder if it is dsbatch's."""
        path = self.path / name
        if not self.owns(name):
            return
        self._start_ledger()
        try:
            if path.is_dir() and not path.is_symlink():
                shutil.rmtree(path)
            else:
                path.unlink(missing_ok=True)
        except OSError as error:
            raise cannot_write(path, error) from error
        self._note(name, None)

    def _has_ledger(self) -> bool:
        return self.lock.path.is_file() and self.lock.path.stat().st_size > 0

    def _ledger(self) -> dict[str, set[str]]:
        if not self._has_ledger():
            return {name: {fingerprint} for name, fingerprint in self._implied_by_records()}
        found: dict[str, set[str]] = {}
        for line in self.lock.path.read_bytes().splitlines():
            with suppress(ValueError, TypeError, KeyError):  # A crash can leave part of a line.
                name, fingerprint = json.loads(line)
                if fingerprint:
                    found.setdefault(name, set()).add(fingerprint)
                else:
                    del found[name]
        return found

    def _start_ledger(self) -> None:
        if not self._has_ledger():
            self._append(list(self._implied_by_records()))

    def _note(self, name: str, fingerprint: str | None) -> None:
        self._start_ledger()
        self._append([(name, fingerprint)])

    def _append(self, entries: Iterable[tuple[str, str | None]]) -> None:
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            with self.lock.path.open("a") as file:
                file.writelines(f"\n{json.dumps(entry)}" for entry in entries)
        except OSError as error:
            raise cannot_write(self.lock.path, error) from error

    def _implied_by_records(self) -> Iterator[tuple[str, str]]:
        """The ledger of a directory without one: a copy that lacks hidden files, or one from a8e9e4f."""
        summary, results = self.path / SUMMARY_FILE, []
        if summary.is_file() and json_io.looks_like_record(summary):
            results.append(MODEL_FILE)
        with suppress(UnreadableError):
            about = json_io.parse(json_io.read_text(self.path / CANDIDATES_FILE), CANDIDATES_FILE)
            usual = best_name(str(about["script"])) if "script" in about else BEST_FILE
            results.append(str(about.get("best", usual)))
            if about.get("kind") == "tuning" and isinstance(trials := about.get("candidates"), list):
                for log in self.path.glob("*/log.txt"):
                    if (match := TRIAL_FOLDER.fullmatch(log.parent.name)) and int(match[1]) <= len(trials):
                        yield log.parent.name, _ANY_CONTENT
        for path in (self.path / name for name in results):
            if path.is_file() and not path.is_symlink():
                yield path.name, _fingerprint(path)


def write_record(directory: Path, name: str, content: Mapping[str, Any]) -> None:
    OutputDirectory(directory).adopt(name)
    json_io.write_json(directory / name, {"format": json_io.FORMAT, **content})


def check_export(target: Path, inputs: Iterable[str | Path | None] = ()) -> None:
    """Raise if the file that a flag such as `-o` names is an input, or has the place of a job's result."""
    for path in {target, Path(os.path.realpath(target))}:
        is_beside_records = any(os.path.lexists(path.parent / name) for name in (*RECORDS, "checkpoint.json"))
        is_result = re.fullmatch(r"model\.pt|checkpoint\.json|(rank|state)-[-0-9]+\.pt", path.name)
        if is_beside_records and (is_result or path.name in (*RECORDS, LEDGER_FILE)):
            raise UnreadableError(f"{target} has the name of one of a job's results. Choose another.")
    if target.is_file() and any(each and is_within(Path(each), target) for each in inputs):
        raise UnreadableError(f"{target} is an input of this command. Write to another file.")


def _fingerprint(path: Path) -> str:
    """A checksum of a file's ends. A file of `torch.save` ends with the checksums of all its tensors."""
    with path.open("rb") as file:
        size, start = os.fstat(file.fileno()).st_size, zlib.crc32(file.read(MIB))
        file.seek(max(0, size - MIB))
        return f"{size}-{zlib.crc32(file.read(), start):08x}"
