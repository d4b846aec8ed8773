"""Running one of dsbatch's tasks on a job's ranks, and collecting its result."""

import subprocess
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from dsbatch.errors import OutOfMemoryError
from dsbatch.launching.devices import Placement
from dsbatch.launching.launcher import launch_job
from dsbatch.launching.requests import RESULT_FILE, Request, encode


@contextmanager
def run_task(
    config: dict[str, Any],
    request: Request,
    placement: Placement,
    variables: Mapping[str, str] | None = None,
    on_partial_result: Callable[[], None] | None = None,
) -> Iterator[Path]:
    """Run the task to its end, and yield the temporary folder that has its files.

    If the ranks run out of memory after they have written a result, `on_partial_result` is called in place of
    the error.
    """
    with tempfile.TemporaryDirectory(prefix="dsbatch-") as scratch:
        folder = Path(scratch)
        try:
            launch_job(
                config, [f"--task={encode(request, folder)}"], placement, subprocess.DEVNULL, variables
            )
        except OutOfMemoryError:
            if not on_partial_result or not (folder / RESULT_FILE).exists():
                raise
            on_partial_result()
        yield folder
