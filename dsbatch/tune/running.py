"""Running one trial's command, and following its log."""

import os
import re
import signal
import subprocess
import sys
import time
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from dsbatch.errors import reports_out_of_memory
from dsbatch.tune.logs import Reader, Reading
from dsbatch.tune.peaks import Peaks

_KILLED = re.compile(r"Signal 9 \(SIGKILL\)|exited on signal 9")
_EXCEPTION = re.compile(r"(?:^|: )[\w.]*(Error|Exception)(: |$)|: error: ")
_KILLED_CODES = (128 + signal.SIGKILL, 256 - signal.SIGKILL)
_POLL_SECONDS = 0.2
_HUNG_SECONDS = 60
"""How long the log may stay silent after an OOM on one rank, as the others may wait for it for ever."""
_MAX_LINE_BYTES = 10_000


@dataclass(frozen=True)
class Outcome:
    reading: Reading | None
    peak_bytes: list[int] | None
    error: str | None = None
    is_out_of_memory: bool = False
    logged_peak_bytes: list[int] | None = None


def run_trial(
    command: Sequence[str],
    variables: Mapping[str, str],
    log: Path,
    reader: Reader,
    timeout: float | None,
    lock: int,
    world_size: int,
) -> Outcome:
    """Run one trial and parse its log. The file descriptor `lock` stays open until its last process exits."""
    environment = {"PYTHONUNBUFFERED": "1", "TRANSFORMERS_VERBOSITY": "info", **os.environ, **variables}
    peaks = Peaks(environment, world_size)
    with log.open("wb") as output, log.open("rb") as written:
        keeper = subprocess.Popen(
            [sys.executable, "-m", "dsbatch.tune.keeper", *command],
            env=environment,
            stdin=subprocess.PIPE,
            stdout=output,
            stderr=output,
            start_new_session=True,
            pass_fds=[lock],
        )
        with keeper:
            follower = _Follower(written, reader)
            code = follower.follow(keeper, peaks, timeout)
    reading = reader.reading()
    if code != 0 and not reader.has_enough:
        ending = "It hung and was killed" if code is None else f"It ended with exit code {code}"
        if code is None and not follower.oom_line:
            return Outcome(None, None, f"It exceeded the --timeout of {timeout:g} s.")
        is_killed = code in _KILLED_CODES or (follower.was_killed and not follower.exception)
        if follower.oom_line or is_killed:
            cause = follower.oom_line or "A process was killed, most likely by the kernel's OOM killer."
            return Outcome(None, None, f"It ran out of memory: {cause}", is_out_of_memory=True)
        return Outcome(
            None, None, f"{ending}: {follower.exception or ' | '.join(follower.last) or 'no output'}"
        )
    if reader.other_sizes:
        fix = "Does the command set the batch itself?"
        if reader.other_sizes.startswith("global batch"):
            fix += " If several ranks share a batch, give their number as --tp or --cp."
        return Outcome(None, None, f"It ignored the sizes asked for: its log has {reader.other_sizes}. {fix}")
    if not reading:
        cause = follower.oom_line or follower.exception or reader.missing
        return Outcome(None, None, f"Its log has no value for the metric. {cause}", bool(follower.oom_line))
    logged = [amount for _, amount in sorted(reader.peak_bytes.items())]
    return Outcome(reading, peaks.by_rank(logged), logged_peak_bytes=logged or None)


class _Follower:
    def __init__(self, log: BinaryIO, reader: Reader) -> None:
        self._log, self._reader, self._rest = log, reader, b""
        self.oom_line = self.exception = ""
        """The first OOM line and the first exception line. A launcher's own errors follow the real one."""
        self.was_killed = False
        self.last: deque[str] = deque(maxlen=3)

    def follow(self, keeper: "subprocess.Popen[bytes]", peaks: Peaks, timeout: float | None) -> int | None:
        """The exit code, or None if the command is still running."""
        start = last_output_at = time.monotonic()
        while True:
            code = keeper.poll()
            peaks.sample(keeper.pid)
            for line in self._lines(is_last=code is not None):
                last_output_at = time.monotonic()
                self._read(line)
            now = time.monotonic()
            is_over = (timeout and now - start > timeout) or (
                self.oom_line and now - last_output_at > _HUNG_SECONDS
            )
            if code is not None or self._reader.has_enough or is_over:
                return code
            with suppress(subprocess.TimeoutExpired):
                keeper.wait(min(_POLL_SECONDS, 0.02 + (now - start) / 10))

    def _lines(self, *, is_last: bool) -> Iterator[str]:
        end = os.fstat(self._log.fileno()).st_size
        while self._log.tell() < end or (is_last and self._rest):
            *lines, rest = re.split(rb"[\r\n]", self._rest + (self._log.read(2**20) or b"\n"))
            self._rest = rest[-_MAX_LINE_BYTES:]
            for line in filter(None, lines):
                yield re.sub(r"\x1b\[[0-9;]*[A-Za-z]", "", line[-_MAX_LINE_BYTES:].decode(errors="replace"))

    def _read(self, line: str) -> None:
        with suppress(ValueError, OverflowError):  # A number with thousands of digits cannot be parsed.
            self._reader.read(line)
        short = line.strip()[:300]
        self.last.append(short)
        if reports_out_of_memory(short) and not re.search(r"(?i)warn|\bINFO\b|\bexcept\b|\bif\b.*:$", short):
            self.oom_line = self.oom_line or short
        elif _EXCEPTION.search(short) and "ChildFailedError" not in short:
            self.exception = self.exception or short
        self.was_killed |= bool(_KILLED.search(short))
