"""`steps.jsonl`, which is written, read and truncated without ever being held in memory."""

import json
import mmap
import os
import shutil
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from itertools import count
from pathlib import Path
from typing import BinaryIO

from dsbatch.errors import UnreadableError
from dsbatch.files import cannot_write, replacing
from dsbatch.records import json_io
from dsbatch.records.names import STEPS_FILE
from dsbatch.records.ownership import OutputDirectory
from dsbatch.records.run import Step
from dsbatch.terminal import say
from dsbatch.units import MIB

_MAX_LINE_CHARS = 16 * MIB


class StepLog:
    """Locks the directory until `close`. The file stays open, as opening it can outlast a short step."""

    def __init__(self, directory: Path) -> None:
        self._file: BinaryIO | None = None
        self._intact_bytes = 0
        self._claim, self._path = ExitStack(), directory / STEPS_FILE
        self._output = OutputDirectory(directory, "choose another output_dir")
        self._claim.enter_context(self._output.claimed([STEPS_FILE]))
        self._open_files = self._claim.enter_context(ExitStack())
        weakref.finalize(self, self._claim.close)  # Many scripts never close their monitor.

    def append(self, step: Step) -> None:
        """Step 0 starts a new file. An earlier run's records move to a folder of their own."""
        try:
            if not self._file or not step.step:
                self._close_file()
                self._output.adopt(STEPS_FILE)
                if not step.step:
                    self._set_aside()
                self._file = self._open_files.enter_context(self._path.open("ab"))
                self._intact_bytes = self._file.tell()
            line = json.dumps({"format": json_io.FORMAT, **vars(step.abridged())}).encode() + b"\n"
            self._file.write(line)
            self._file.flush()
            self._intact_bytes += len(line)
        except OSError as error:
            self._drop_partial_line()
            raise cannot_write(self._path, error) from error

    def keep(self, steps: int) -> None:
        """Drop the records from that step on, and whatever a crash has left after the others."""
        self._close_file()
        try:
            if steps and self._has_content():
                _convert_to_utf8(self._path)
                with self._path.open("r+b") as file:
                    if (end := _end_of_records(file, steps)) > 0:
                        file.truncate(end)
                        file.seek(end)
                        file.write(b"\n")
                        return
                self._set_aside()
        except OSError as error:
            raise cannot_write(self._path, error) from error

    def close(self) -> None:
        self._close_file()
        self._claim.close()

    def _close_file(self) -> None:
        self._file = None
        with suppress(OSError):  # Each line was flushed, so `append` has raised any error already.
            self._open_files.close()

    def _drop_partial_line(self) -> None:
        """Later steps may be appended once the disk has room again."""
        if self._file:
            self._close_file()
            with suppress(OSError):
                os.truncate(self._path, self._intact_bytes)

    def _has_content(self) -> bool:
        return self._path.exists() and self._path.stat().st_size > 0

    def _set_aside(self) -> None:
        if self._has_content():
            folders = (self._path.with_name(f"earlier-{number}") for number in count(1))
            (folder := next(each for each in folders if not os.path.lexists(each))).mkdir()
            self._path.rename(folder / STEPS_FILE)
            say(f"The records of an earlier run in {self._path.parent} are now in {folder}.", stderr=True)


def read_steps(directory: Path) -> list[Step]:
    return list(stream_steps(directory))


def stream_steps(directory: Path, on_damage: Callable[[str], None] | None = None) -> Iterator[Step]:
    """The records, one at a time. What a crash leaves is skipped: NUL bytes, and a truncated last line.

    Any other damaged line raises `UnreadableError`, unless `on_damage` takes its message.
    """
    path = directory / STEPS_FILE
    try:
        with json_io.open_text(path) as file:
            for number, line in enumerate(iter(lambda: file.readline(_MAX_LINE_CHARS), ""), start=1):
                if not (text := line.rstrip("\0\n").rpartition("\0")[2]).strip():
                    continue
                try:
                    yield json_io.decode(Step, text, f"{path}:{number}")
                except UnreadableError as error:
                    is_last = not line.endswith("\n") and len(line) < _MAX_LINE_CHARS
                    if "\0" in line or (is_last and line.startswith("{") and not json_io.is_json(line)):
                        continue
                    if not on_damage:
                        raise
                    on_damage(str(error))
    except OSError as error:
        raise UnreadableError(f"Cannot read {path}: {error.strerror}.") from error


def _convert_to_utf8(path: Path) -> None:
    """An editor may have saved the file in another encoding, to which no line can be appended."""
    with json_io.open_text(path) as source:
        if source.encoding != "utf-8":
            with replacing(path) as scratch, scratch.open("w", encoding="utf-8") as target:
                shutil.copyfileobj(source, target)


def _end_of_records(file: BinaryIO, steps: int) -> int:
    """Where the last intact record before that step ends, without its newline. It reads from the end."""
    with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        end = len(content)
        while end > 0:
            start = content.rfind(b"\n", 0, end) + 1
            line = content[start : min(end, start + _MAX_LINE_CHARS)].rstrip(b"\0")
            with suppress(UnreadableError):
                if json_io.decode(Step, line.rpartition(b"\0")[2].decode(errors="replace"), "").step < steps:
                    return start + len(line)
            end = start - 1
    return 0
