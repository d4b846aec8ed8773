"""What a dsbatch command and its ranks tell each other through the environment. Free of torch."""

import os
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

from dsbatch.device.cluster import local_rank

OWNER_VARIABLE = "DSBATCH_OWNER_PID"
"""The process id of the dsbatch command that started this job. The job must end when that command does."""
FAILURE_VARIABLE = "DSBATCH_FAILURE_FILE"
"""The file in which the first rank to fail leaves its message for that command."""
STATUS_VARIABLE = "DSBATCH_STATUS_DIR"
"""The folder for what that command needs for a restart. Ranks write it early, as they may be killed."""
OUT_OF_MEMORY_EXIT = 12  # ENOMEM


@lru_cache(1)
def report_micro_batch(size: int) -> None:
    """Tell the dsbatch command that the ranks are about to run this micro-batch."""
    _leave("micro_batch", str(size))


def report_start() -> None:
    """Tell the dsbatch command that the output directory now belongs to this run."""
    _leave("started", "")


def read_status(folder: Path) -> tuple[int, bool]:
    """The last micro-batch reported since the last call, or 0, and whether the run has started."""
    size = 0
    with suppress(OSError, ValueError):
        size = int((folder / "micro_batch").read_text())
        (folder / "micro_batch").unlink()
    return size, (folder / "started").exists()


def _leave(name: str, text: str) -> None:
    if (folder := os.environ.get(STATUS_VARIABLE)) and local_rank() == 0:
        with suppress(OSError):
            Path(folder, name).write_text(text)
