"""The log beside the report, which takes all output of the checks."""

import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from dsbatch.errors import UnreadableError
from dsbatch.files import check_writable

_LOG_HEADING = "The output of dsbatch gpu-check."
_REPORT_KEY = '"ranks_share_a_gpu"'


def start_log(report: Path) -> Path:
    """Start the log of the report at this path. Raises if either would replace a file of the user's."""
    if report.is_dir() or report.suffix == ".log":
        raise UnreadableError(f"-o {report} must name the report, as in -o runs/gpu-check.json.")
    check_writable(report.parent)
    log = report.with_suffix(".log")
    for path, mark in ((report, _REPORT_KEY), (log, _LOG_HEADING)):
        if path.is_file() and path.stat().st_size and not _starts_with_mark(path, mark):
            raise UnreadableError(f"{path} is not from dsbatch gpu-check. Delete it, or choose another -o.")
    log.parent.mkdir(parents=True, exist_ok=True)
    log.write_text(f"{_LOG_HEADING}\n")
    return log


def _starts_with_mark(path: Path, mark: str) -> bool:
    with path.open(errors="replace") as file:
        return mark in file.read(200)


@contextmanager
def logging_to(log: Path) -> Iterator[None]:
    """Send all output of this process and of its children to the log."""
    usual = {descriptor: os.dup(descriptor) for descriptor in (1, 2)}
    with log.open("ab") as file:
        for descriptor in usual:
            os.dup2(file.fileno(), descriptor)
    try:
        yield
    finally:
        sys.stdout.flush()
        for descriptor, copy in usual.items():
            os.dup2(copy, descriptor)
            os.close(copy)


def warnings_in(log: Path) -> list[str]:
    lines = log.read_text(errors="replace").splitlines()
    return sorted({line.strip()[:300] for line in lines if re.search("(?i)warning", line)})[:20]
